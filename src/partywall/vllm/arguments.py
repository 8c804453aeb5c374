"""Fit vLLM's own arguments and its API server to shares, so that a model starts with its recipe's flags."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.media import connector
from vllm.renderers.base import BaseRenderer
from vllm.utils.async_utils import make_async

from partywall.vllm import internals
from partywall.vllm.settings import CannotIsolate

# There are more threads than a gateway's spacing lets images arrive at once, so none queues behind another share's.
_MEDIA_THREADS = 256


def install() -> None:
    internals.check("media connector", connector)
    from_cli_args, initialise = EngineArgs.from_cli_args.__func__, BaseRenderer.__init__
    threads = connector.global_thread_pool = ThreadPoolExecutor(_MEDIA_THREADS, "partywall-media")

    def from_fitted_args(cls: type, arguments: Any) -> Any:
        fitted = from_cli_args(cls, arguments)
        internals.check("engine arguments", fitted)
        # This cache is shared by all tenants, and is the reason why vLLM has one thread for their images.
        fitted.mm_processor_cache_gb = 0
        _require_a_slot_for_each_adapter(fitted, getattr(arguments, "lora_modules", None) or ())
        return fitted

    def initialise_with_threads(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        internals.check("renderer", self)
        self._process_multimodal_async = make_async(self._process_multimodal, executor=threads)

    EngineArgs.from_cli_args = classmethod(from_fitted_args)
    BaseRenderer.__init__ = initialise_with_threads


def _require_a_slot_for_each_adapter(arguments: Any, modules: Any) -> None:
    """With too few slots, one share's request would evict another's adapter, to be read from disk inside a step."""
    count = len(modules) + len(arguments.default_mm_loras or ())
    if arguments.enable_lora and count > arguments.max_loras:
        raise CannotIsolate(f"Partywall's shares need a slot for each LoRA adapter; pass --max-loras {count}")
    if arguments.enable_lora and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        raise CannotIsolate("shares need every adapter in --lora-modules; unset VLLM_ALLOW_RUNTIME_LORA_UPDATING")
