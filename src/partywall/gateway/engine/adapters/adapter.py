"""Any OpenAI-compatible server, and the base of the other adapters."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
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
    Finding.FOLLOWS_PROMPTS: "have the router choose in turn or at random; or let the gateway route, with "
    "`discover: dns` or a backend for each replica; or see the backend's `router_follows`",
    Finding.LEAKS_IN_A_TIER: "turn the second tier off, or use one that honours `cache_salt`",
    Finding.TIER_UNCHECKED: "set the backend's `first_tier_tokens`",
    Finding.UNCLEAR: "check its load, or have it report cached tokens, which need no clock",
}


@dataclass(frozen=True)
class Facts:
    """The engine reports these facts about itself. A field is None if the engine does not report it."""

    slots: int | None = None
    speculation: Speculation | None = None
    """This is a lower bound: the engine may share more than it reports."""
    may_share_drafts: bool = True
    """This is false only if the engine shows that no request's drafts come from another request."""
    has_plugin: bool = False
    """This is true if the engine runs a release of Partywall's plug-in that gives each salt its own grammar cache."""
    has_second_tier: bool = False
    first_tier_tokens: int | None = None
    workers: int = 0
    """If the URL leads to a router, this is the number of engines that it lists."""
    ranks: int | None = None
    context_tokens: int | None = None
    unseeded_routes: tuple[str, ...] = ()
    """On these routes the engine samples every request from one random stream, whatever the gateway sends."""
    trouble_with_seeds: str | None = None
    """This says why the engine must not be sent seeds at all, and is None if it may be."""
    unsupported: tuple[str, ...] = ()
    """The engine's present settings cannot take these request fields."""


class Pin(NamedTuple):
    slot: int
    reuse: bool


class Adapter:
    unsupported: ClassVar[tuple[str, ...]] = ()
    """The engine would ignore these request fields."""
    streams_upstream: ClassVar[tuple[str, ...]] = ()
    """On these routes a plain reply is fetched as a stream."""
    resumes: ClassVar[dict[str, Json]] = {}
    """On these routes a reply can be continued from its text, by sending the given fields."""
    trims_continued_chat: ClassVar[bool] = True
    one_token_per_event: ClassVar[bool] = False
    seeded_routes: ClassVar[tuple[str, ...]] = ("chat", "completions")
    salts_media: ClassVar[tuple[str, ...]] = ()
    """On these routes `prompt_salting` covers the engine's media caches."""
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

    def prompt_salting(self, dialect: Dialect, salt: str | None, has_media: bool) -> Callable[[Json], None] | None:
        """Returns a function that salts a request's prompt, or None if none is needed. A child process may run it."""
        if self.config.secret_prefix and dialect.name in PREFIXED_ROUTES:
            return partial(dialect.prefix_prompt, prefix=f"[{(salt or single_use_salt())[:32]}]\n")
        return None


class SaltingAdapter(Adapter):
    advice = "check that the engine's version honours `cache_salt`, and that nothing before it drops the field"

    def partition(self, request: Json, dialect: Dialect, salt: str | None, pin: Pin | None) -> None:
        if dialect.runs_model:
            request["cache_salt"] = salt or single_use_salt()
