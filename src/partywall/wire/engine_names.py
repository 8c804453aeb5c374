"""Which engine wrote a model list."""

from collections.abc import Mapping

from partywall.wire.shape import Json

SIMULATED = "simulated"
_OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "library": "ollama",
    "partywall": "partywall",
    "partywall-sim": SIMULATED,
}


def engine_of(model: Json, headers: Mapping[str, str]) -> str:
    if headers.get("server") == "llama.cpp":
        return "llama.cpp"
    return _OWNERS.get(str(model.get("owned_by")), "unknown")
