"""What to audit, as whom, and how hard."""

from typing import Any

import msgspec


def trials_to_rule_out(bits: float) -> int:
    """Roughly how many trials bring the upper bound down to `bits` when nothing leaks."""
    return round(48 / bits**2)


class Identity(msgspec.Struct, frozen=True):
    """One of the operator's own keys. Everything here but the URL is secret, and stays out of records."""

    url: str
    key: str = ""
    headers: dict[str, str] = {}
    body: dict[str, Any] = {}
    ca_file: str | None = None

    def __repr__(self) -> str:
        return f"Identity({self.url})"


class Settings(msgspec.Struct, frozen=True):
    """Recorded in every report."""

    channels: tuple[str, ...] = ("cache", "batching", "arrival")
    routes: tuple[str, ...] = ("chat",)
    model: str | None = None
    alpha: float = 0.001
    resolution: float = 0.35
    max_trials: int = 1000
    max_seconds: float = 1800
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
