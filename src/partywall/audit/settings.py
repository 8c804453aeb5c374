"""The audit's settings, and the identities that it sends requests as."""

from typing import Any

import msgspec

from partywall.leakage import Bits

RESOLUTION = 0.15
ADVANTAGE_TO_RULE_OUT = 0.35
"""With few observables, `upper` falls before the test learns to find a leak, so a pass also bounds the advantage."""


def trials_to_rule_out(resolution: float, is_exact: bool = False) -> int:
    """Estimate the trials that a pass takes when nothing leaks. `is_exact` says that observations then never vary."""
    if is_exact:
        return round(11 / resolution)
    return round(max(72 / resolution, 48 / max(resolution, ADVANTAGE_TO_RULE_OUT) ** 2))


class Identity(msgspec.Struct, frozen=True):
    """An identity is one of the operator's keys. Everything in it but the URL is secret, and stays out of records."""

    url: str
    key: str = ""
    headers: dict[str, str] = {}
    body: dict[str, Any] = {}
    ca_file: str | None = None
    query: str = ""
    """The query string includes its `?`, and is appended to every route of the API."""
    api_root: str = "/v1"
    """The API root is the path between the URL and `/chat/completions`."""

    def path_of(self, route_path: str) -> str:
        return self.api_root + route_path.removeprefix("/v1")

    def __repr__(self) -> str:
        return f"Identity({self.url})"


class Settings(msgspec.Struct, frozen=True):
    """These settings are recorded in every report."""

    channels: tuple[str, ...] = ("cache", "batching", "arrival", "numerics")
    routes: tuple[str, ...] = ("chat",)
    model: str | None = None
    alpha: float = 0.001
    resolution: float = RESOLUTION
    max_trials: int = 1500
    max_seconds: float = 3600
    timeout: float = 120
    prompt_tokens: int | None = None
    output_tokens: int = 8
    stream: bool = True
    expect_no_reuse: bool = False
    flood_tokens: int = 20_000
    burst: int = 16
    load: int = 0
    sham: bool = False
    surface: bool = True
    query_rate: float | None = None
    secret_bits: float = 32
    budget_bits: float = 64
    max_replicas: int = 16
    screens: bool = False
    """Try each channel's other shapes of request, briefly."""
    sizing: bool = False
    """Once a leak is found, measure its size with a secret of many levels."""
    total_seconds: float | None = None

    def is_resolved(self, bits: Bits) -> bool:
        return bits.upper <= self.resolution and bits.advantage <= max(self.resolution, ADVANTAGE_TO_RULE_OUT)
