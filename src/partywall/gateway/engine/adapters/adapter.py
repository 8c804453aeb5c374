"""Any OpenAI-compatible server, and the base of the other adapters."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

from partywall.controls.partition.core.salts import single_use_salt
from partywall.gateway.engine.health import Finding
from partywall.policy.engines import PREFIXED_ROUTES
from partywall.policy.schema import Backend
from partywall.wire.dialect import Dialect
from partywall.wire.shape import Json

Get = Callable[[str], Awaitable[bytes | None]]
Speculation = Literal["none", "private", "shared_pool"]
SPECULATION = get_args(Speculation)
_ADVICE = {
    Finding.LEAKS_WHEN_LARGE: "look for a proxy, a connector or a setting that treats large requests differently",
    Finding.NO_REUSE: "set `prefix_cache: false` if reuse is off, or `replicas` if the URL leads to more than eight",
    Finding.UNCLEAR: "check its load, or have it report cached tokens, which need no clock",
}


@dataclass(frozen=True)
class Facts:
    """What the engine shows of itself. None: it does not show."""

    slots: int | None = None
    speculation: Speculation | None = None
    ranks: int | None = None
    context_tokens: int | None = None
    unseeded_routes: tuple[str, ...] = ()
    """On which it samples every request from one random stream, whatever the gateway sends."""
    trouble_with_seeds: str | None = None
    """Why it must not be sent seeds at all."""
    unsupported: tuple[str, ...] = ()
    """Request fields that its present settings cannot take."""


class Pin(NamedTuple):
    slot: int
    reuse: bool


class Adapter:
    unsupported: ClassVar[tuple[str, ...]] = ()
    """Request fields that the engine would ignore."""
    streams_upstream: ClassVar[tuple[str, ...]] = ()
    """Routes on which a plain reply is fetched as a stream."""
    resumes: ClassVar[dict[str, Json]] = {}
    """Routes on which a reply can be continued from its text, and the fields that ask for it."""
    trims_continued_chat: ClassVar[bool] = True
    one_token_per_event: ClassVar[bool] = False
    seeded_routes: ClassVar[tuple[str, ...]] = ("chat", "completions")
    advice_on_seeds: ClassVar[str] = ""
    advice: ClassVar[str] = "check the backend's `engine`, `secret_prefix` and `prefix_cache`"

    def __init__(self, config: Backend) -> None:
        self.config = config

    def advice_on(self, finding: Finding) -> str:
        return _ADVICE.get(finding, self.advice)

    async def inspect(self, get: Get) -> Facts:
        return Facts()

    def partition(self, request: Json, dialect: Dialect, salt: str | None, pin: Pin | None) -> None:
        """Put `request`, which is the caller's own copy, in the partition."""

    def seed(self, request: Json, dialect: Dialect, seed: int) -> None:
        """Give `request` a random stream of its own, unless its client did. To engines, -1 means no seed."""
        if dialect.name in self.seeded_routes and request.get("seed", -1) == -1:
            request["seed"] = seed

    def secret_prefix(self, dialect: Dialect, salt: str | None) -> str:
        """What the prompt must start with, on an engine that has no other partition."""
        if self.config.secret_prefix and dialect.name in PREFIXED_ROUTES:
            return f"[{(salt or single_use_salt())[:32]}]\n"
        return ""


class SaltingAdapter(Adapter):
    advice = "check that the engine's version honours `cache_salt`, and that nothing before it drops the field"

    def partition(self, request: Json, dialect: Dialect, salt: str | None, pin: Pin | None) -> None:
        if dialect.runs_model:
            request["cache_salt"] = salt or single_use_salt()
