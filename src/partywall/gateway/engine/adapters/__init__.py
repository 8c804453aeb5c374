"""Each kind of engine has an adapter, which knows how to put a request in a partition and how to inspect the engine."""

from partywall.gateway.engine.adapters.adapter import Adapter
from partywall.gateway.engine.adapters.llamacpp import LlamaCpp
from partywall.gateway.engine.adapters.ollama import Ollama
from partywall.gateway.engine.adapters.sglang import SGLang
from partywall.gateway.engine.adapters.vllm import Vllm

ADAPTERS: dict[str, type[Adapter]] = {
    "vllm": Vllm,
    "sglang": SGLang,
    "llama.cpp": LlamaCpp,
    "ollama": Ollama,
    "openai": Adapter,
}
