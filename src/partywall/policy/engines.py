"""What each engine can enforce."""

from dataclasses import dataclass
from typing import Literal

_ALL = ("chat", "completions", "responses", "messages", "count_tokens", "embeddings")
PREFIXED_ROUTES = ("chat", "completions")


@dataclass(frozen=True)
class Abilities:
    partition: Literal["salt", "slot"] | None
    partitioned_routes: tuple[str, ...]
    """`count_tokens` uses no cache, so it is here wherever the engine has it."""
    unsalted_caches: bool = True
    routes: tuple[str, ...] = _ALL


ABILITIES = {
    "vllm": Abilities("salt", _ALL),
    "sglang": Abilities("salt", ("chat", "completions", "responses", "count_tokens")),
    "llama.cpp": Abilities("slot", ("chat", "completions", "responses", "count_tokens"), unsalted_caches=False),
    "ollama": Abilities(None, PREFIXED_ROUTES),
    "openai": Abilities(None, PREFIXED_ROUTES),
}
