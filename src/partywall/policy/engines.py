"""What each engine can enforce."""

from dataclasses import dataclass
from typing import Literal

from partywall.wire.routes import DIALECTS, TOKENISING_ROUTES

_ALL = tuple(DIALECTS)
_TEXT_ROUTES = ("chat", "completions", "responses", *TOKENISING_ROUTES)
STAMPED_ROUTES = ("chat", "completions", "responses", "messages")
"""These are the routes on which a request's stamp reaches vLLM's scheduler."""
PREFIXED_ROUTES = ("chat", "completions")


@dataclass(frozen=True)
class Abilities:
    partition: Literal["salt", "slot"] | None
    partitioned_routes: tuple[str, ...]
    """The tokenising routes use no cache, so they count as partitioned wherever the engine has them."""
    unsalted_caches: bool = True
    routes: tuple[str, ...] = _ALL
    one_random_stream: bool = True
    """If true, all requests without a seed may draw from the same random stream."""


ABILITIES = {
    "vllm": Abilities("salt", _ALL),
    "sglang": Abilities("salt", _TEXT_ROUTES),
    "llama.cpp": Abilities("slot", _TEXT_ROUTES, unsalted_caches=False, one_random_stream=False),
    "ollama": Abilities(None, PREFIXED_ROUTES, one_random_stream=False),
    "openai": Abilities(None, PREFIXED_ROUTES),
}
