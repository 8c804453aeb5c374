"""One adapter an engine: how to put a request in a partition, and how to ask the engine about itself."""

from partywall.gateway.engines.adapter import Adapter
from partywall.gateway.engines.llamacpp import LlamaCpp
from partywall.gateway.engines.ollama import Ollama
from partywall.gateway.engines.sglang import SGLang
from partywall.gateway.engines.vllm import Vllm

ADAPTERS: dict[str, type[Adapter]] = {
    "vllm": Vllm,
    "sglang": SGLang,
    "llama.cpp": LlamaCpp,
    "ollama": Ollama,
    "openai": Adapter,
}
