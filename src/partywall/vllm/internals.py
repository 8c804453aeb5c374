"""Everything that Partywall takes from vLLM beyond `SchedulerInterface`, which is itself not a public interface.

`check` runs when the engine starts. A name that a release has dropped then stops the engine, with that name in the
error, and never turns a protection off in silence. No other file may use a default for a missing name.
"""

import copy
import importlib.util
import sys
import time
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import vllm
from vllm import envs
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.request import Request, RequestStatus

from partywall.vllm.settings import CannotIsolate

RELEASE: tuple[int, ...] = tuple(vllm.__version_tuple__[:2])
FIRST_RUNNER = "vllm.v1.worker.gpu_model_runner"
_STOP_CONTEXT_TOKENS = 32


def _names(text: str, since: tuple[int, int] = (0, 0), before: tuple[int, int] = (1 << 30, 0)) -> list[str]:
    return text.split() if since <= RELEASE < before else []


NAMES = {
    "scheduler": [
        *_names("requests running waiting kv_holding_waiting reset_preempted_req_ids _preempt_request"),
        *_names("max_model_len max_num_running_reqs max_num_active_reqs max_num_scheduled_tokens"),
        *_names("num_spec_tokens num_lookahead_tokens block_size"),
        *_names("kv_cache_manager.watermark_blocks kv_cache_manager.get_computed_blocks"),
        *_names("kv_cache_manager.coordinator.single_type_managers kv_cache_manager.block_pool.blocks"),
        *_names("kv_cache_manager.block_pool.get_new_blocks kv_cache_manager.block_pool.free_blocks"),
        *_names("kv_cache_manager.block_pool.get_num_free_blocks"),
        *_names("prev_step_scheduled_req_ids", before=(0, 33)),
    ],
    "grammar manager": _names("grammar_init _use_async_grammar_compilation"),
    "grammar manager with a tokenizer": _names("tokenizer"),
    "request": [
        *_names("arrival_time client_index num_tokens num_tokens_with_spec num_computed_tokens spec_token_ids"),
        *_names("num_output_placeholders prompt_token_ids status sampling_params.extra_args sampling_params.seed"),
        *_names("sampling_params.stop sampling_params.sampling_type"),
        *_names("structured_output_request.grammar structured_output_request.is_grammar_ready"),
        *_names("sampling_params.structured_outputs._backend"),
    ],
    "output processor": _names("process_outputs"),
    "output collector": _names("put get get_nowait"),
    "async_llm module": _names("RequestOutputCollector"),
    "first model runner": _names("input_batch.generators discard_request_mask.np"),
}


def check(kind: str, instance: Any) -> None:
    missing = []
    for name in NAMES[kind]:
        try:
            attrgetter(name)(instance)
        except AttributeError:
            missing.append(name)
    if missing:
        raise CannotIsolate(
            f"vLLM {vllm.__version__} has no {', '.join(missing)} in its {kind}; "
            "docs/shares.md lists the versions that Partywall runs in"
        )


def request_with_a_grammar(config: Any) -> Any:
    """One of no tenant's, to check names on and to build a compiler with."""
    grammar, backend = StructuredOutputsParams(json_object=True), config.structured_outputs_config.backend
    request = Request("partywall", [0], SamplingParams(structured_outputs=grammar), None)
    check("request", request)
    request.sampling_params.structured_outputs._backend = "xgrammar" if backend == "auto" else backend
    return request


def tokenizer_of(manager: Any, config: Any) -> Any:
    """None only where the engine has none, and so refuses stop strings."""
    check("grammar manager", manager)
    if config.model_config.skip_tokenizer_init:
        return None
    check("grammar manager with a tokenizer", manager)
    return manager.tokenizer


def compile_grammar(manager: Any, request: Any, start_compiling: Callable[[Any], None]) -> Any:
    """On this thread, and without touching the request. `start_compiling` is the manager's own `grammar_init`."""
    manager._use_async_grammar_compilation = False
    double = copy.copy(request)
    double.structured_output_request = copy.copy(request.structured_output_request)
    start_compiling(double)
    return double.structured_output_request.grammar


def stop_finder(tokenizer: Any, request: Any) -> Any:
    """vLLM would decode the whole prompt to prime it. Only the first token's text depends on the prompt's end."""
    tail = SimpleNamespace(
        request_id=request.request_id,
        sampling_params=request.sampling_params,
        prompt_token_ids=request.prompt_token_ids[-_STOP_CONTEXT_TOKENS:],
        prompt_embeds=None,
    )
    return IncrementalDetokenizer.from_new_request(tokenizer, tail)


def set_seed(sampling: Any, seed: int) -> None:
    sampling.seed = seed
    vars(sampling).pop("sampling_type", None)  # It is cached, and says whether there is a seed.


def waiting_in(stock: Any) -> Iterable[Any]:
    return chain(stock.kv_holding_waiting, stock.waiting)


def preempt(stock: Any, request: Any) -> None:
    """As vLLM's own `reset_prefix_cache` does it."""
    stock.running.remove(request)
    stock._preempt_request(request, time.monotonic(), drop_stale_output=True)
    if "prev_step_scheduled_req_ids" in NAMES["scheduler"]:
        stock.prev_step_scheduled_req_ids.discard(request.request_id)


def withdraw(stock: Any, request: Any) -> None:
    """It stays in `stock.requests`, so that the output of a step that is under way is dropped and accounted for."""
    if request.status == RequestStatus.RUNNING:
        preempt(stock, request)
    for queue in (stock.kv_holding_waiting, stock.waiting):
        queue.remove_requests([request])


def uses_the_second_runner(config: Any) -> bool:
    """Later releases have no other."""
    return importlib.util.find_spec(FIRST_RUNNER) is None or bool(config.use_v2_model_runner)


def has_one_scale_for_the_batch(config: Any) -> bool:
    """Whether activations are quantised by their largest value over all the requests in a step."""
    if not (method := config.quant_config):
        return False
    name, has_experts = method.get_name(), config.model_config.is_moe
    if name == "compressed-tensors":
        inputs = [scheme.get("input_activations") for scheme in method.target_scheme_map.values()]
        return has_experts and any(each and each.dynamic and each.strategy == "tensor" for each in inputs)
    if name == "quark":
        return _has_a_dynamic_tensor_scale(method.quant_config)
    if not (_is_dynamic_fp8(method) or _is_dynamic_fp8(method.online_quantization_config)):
        return False
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import cutlass_fp8_supported

    # Dense layers have a scale for each token if CUTLASS runs them, and experts if vLLM is batch-invariant.
    experts_by_token = envs.VLLM_BATCH_INVARIANT and RELEASE >= (0, 36)
    return (has_experts and not experts_by_token) or not cutlass_fp8_supported()


def _is_dynamic_fp8(method: Any) -> bool:
    if method and method.get_name() == "fp8":
        return method.activation_scheme == "dynamic" and method.weight_block_size is None
    if not (method and method.get_name() == "online"):
        return False
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTensorSym, kFp8StaticTensorSym

    specs = filter(None, [method.args.linear, method.args.moe, *(method.args.targets or {}).values()])
    return any(
        spec in ("fp8", "fp8_per_tensor")
        if isinstance(spec, str)
        else spec.weight == kFp8StaticTensorSym or spec.activation == kFp8DynamicTensorSym
        for spec in specs
    )


def _has_a_dynamic_tensor_scale(settings: Any) -> bool:
    """In Quark's settings, at any depth."""
    if isinstance(settings, dict) and settings.get("is_dynamic") and settings.get("qscheme") == "per_tensor":
        return True
    inner = settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list) else ()
    return any(map(_has_a_dynamic_tensor_scale, inner))


def longest_beside_drafts(config: Any) -> int:
    """The first model runner stops drafting for every request once any one has no room left for its drafts."""
    if not config.speculative_config or uses_the_second_runner(config):
        return sys.maxsize
    return int(config.model_config.max_model_len - config.num_speculative_tokens - 1)
