"""What each engine can enforce."""

from dataclasses import dataclass
from typing import Literal

from partywall.wire.routes import DIALECTS, TOKENISING_ROUTES

_ALL = tuple(DIALECTS)
_TEXT_ROUTES = ("chat", "completions", "responses", *TOKENISING_ROUTES)
STAMPED_ROUTES = ("chat", "completions", "responses", "messages")
"""On which a stamp reaches vLLM's scheduler."""
PREFIXED_ROUTES = ("chat", "completions")


@dataclass(frozen=True)
class Abilities:
    partition: Literal["salt", "slot"] | None
    partitioned_routes: tuple[str, ...]
    """Tokenising uses no cache, so it is here wherever the engine has it."""
    unsalted_caches: bool = True
    routes: tuple[str, ...] = _ALL
    one_random_stream: bool = True
    """Whether all requests without a seed may draw from one."""


ABILITIES = {
    "vllm": Abilities("salt", _ALL),
    "sglang": Abilities("salt", _TEXT_ROUTES),
    "llama.cpp": Abilities("slot", _TEXT_ROUTES, unsalted_caches=False, one_random_stream=False),
    "ollama": Abilities(None, PREFIXED_ROUTES, one_random_stream=False),
    "openai": Abilities(None, PREFIXED_ROUTES),
}
