"""Everything that Partywall takes from vLLM beyond `SchedulerInterface`, which is itself not a public interface.

`check` runs when the engine starts. A name that a release has dropped then stops the engine, with that name in the
error, and never turns a protection off in silence. No other file may use a default for a missing name.
"""

import copy
import dataclasses
import importlib.util
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import vllm
from vllm import envs
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.request import Request, RequestStatus

from partywall.vllm.settings import CannotIsolate

RELEASE: tuple[int, ...] = tuple(vllm.__version_tuple__[:2])
FIRST_RUNNER = "vllm.v1.worker.gpu_model_runner"
_STOP_CONTEXT_TOKENS = 32
_WEIGHTS_ONLY = ("auto_awq", "auto_gptq")


def _names(text: str, since: tuple[int, int] = (0, 0), before: tuple[int, int] = (1 << 30, 0)) -> list[str]:
    return text.split() if since <= RELEASE < before else []


CACHE_COUNTS = _names("requests queries hits preempted_requests preempted_queries preempted_hits")
SCHEDULER_COUNTS = [*_names("kv_cache_eviction_events"), *_names("num_preempted_reqs", since=(0, 36))]
HAS_PACKED_LOGPROBS = RELEASE >= (0, 36)
"""Before 0.36, each output holds its own logprobs."""
KEEPS_DRAFTS_BY_REQUEST = RELEASE >= (0, 36)
"""Before 0.36, a worker can give the scheduler only the drafts of its latest pass."""
SAMPLER_CAN_BE_INVARIANT = RELEASE >= (0, 36)
"""Before 0.36, top-p changes its whole algorithm with the size of the batch."""
COMPILES_WITH_A_GIVEN_BACKEND = RELEASE >= (0, 36)
"""Before 0.36, an engine has one grammar backend, which its manager holds."""
_CLIP = "_clip_prefill_chunk_end" if RELEASE >= (0, 36) else "_reserve_prefill_lookahead"
NAMES = {
    "configuration": [
        *_names("parallel_config.enable_eplb parallel_config.enable_elastic_ep max_concurrent_batches"),
        *_names("mamba_config.enable_stochastic_rounding scheduler_config.stream_interval scheduler_config.watermark"),
        *_names("cache_config.enable_prefix_caching attention_config.backend attention_config.backend_per_kind"),
        *_names("attention_config.flash_attn_version model_config.logprobs_mode reasoning_config"),
    ],
    "cache configuration": _names("num_blocks kv_cache_groups has_mamba_layers hisparse_host_num_blocks"),
    "environment": _names("VLLM_USE_RUST_FRONTEND VLLM_BATCH_INVARIANT"),
    "scheduler class": ["_mamba_block_aligned_split", _CLIP],
    "scheduler": [
        *_names("requests running waiting kv_holding_waiting reset_preempted_req_ids _preempt_request"),
        *_names("max_model_len max_num_running_reqs max_num_active_reqs max_num_scheduled_tokens"),
        *_names("num_spec_tokens num_lookahead_tokens num_prefill_lookahead block_size hash_block_size"),
        *_names("vllm_config kv_cache_config max_num_encoder_input_tokens scheduler_config.disable_chunked_mm_input"),
        *_names("encoder_cache_manager.cached reset_encoder_cache"),
        *_names("prefill_chunk_alignment num_hash_lookahead_tokens", since=(0, 36)),
        *_names("use_eagle_block_drop", before=(0, 33)),
        *_names("kv_cache_manager.watermark_blocks kv_cache_manager.get_computed_blocks"),
        *_names("kv_cache_manager.coordinator.single_type_managers kv_cache_manager.block_pool.blocks"),
        *_names("kv_cache_manager.block_pool.get_new_blocks kv_cache_manager.block_pool.free_blocks"),
        *_names("kv_cache_manager.block_pool.get_num_free_blocks kv_cache_manager.block_pool.num_gpu_blocks"),
        *_names("kv_cache_manager.block_pool.null_block.pool"),
        *_names("prev_step_scheduled_req_ids", before=(0, 33)),
    ],
    "cache manager": _names("block_size max_admission_blocks_per_request"),
    "cache group": [
        *_names("kv_cache_spec.max_memory_usage_bytes kv_cache_spec.page_size_bytes", before=(0, 36)),
        *_names("kv_cache_specs max_allocated_blocks_per_request", since=(0, 36)),
    ],
    "statistics": [
        *SCHEDULER_COUNTS,
        *(f"prefix_cache_stats.{name}" for name in CACHE_COUNTS),
        *_names("spec_decoding_stats num_running_reqs num_waiting_reqs num_skipped_waiting_reqs kv_cache_usage"),
    ],
    "outputs": [*_names("outputs finished_requests"), *_names("packed_logprobs", since=(0, 36))],
    "top-p kernels": _names("num_splits", since=(0, 36)),
    "xgrammar": _names("TokenizerInfo.from_huggingface"),
    "xgrammar backend": _names("_filter_special_tokens", since=(0, 36)),
    "grammar manager class": _names("_create_grammar"),
    "grammar manager": _names("grammar_init _use_async_grammar_compilation"),
    "grammar manager with a tokenizer": _names("tokenizer"),
    "request": [
        *_names("arrival_time client_index num_tokens num_tokens_with_spec num_computed_tokens spec_token_ids"),
        *_names("num_output_placeholders prompt_token_ids status sampling_params.extra_args sampling_params.seed"),
        *_names("sampling_params.stop sampling_params.sampling_type mm_features cache_salt get_num_encoder_embeds"),
        *_names("structured_output_request.grammar structured_output_request.is_grammar_ready"),
        *_names("sampling_params.structured_outputs._backend"),
    ],
    "engine arguments": _names("mm_processor_cache_gb enable_lora max_loras default_mm_loras"),
    "renderer": _names("_process_multimodal _process_multimodal_async"),
    "media connector": _names("global_thread_pool"),
    "output processor": _names("process_outputs"),
    "output collector": _names("put get get_nowait"),
    "async_llm module": _names("RequestOutputCollector"),
    "first model runner": [
        *_names("input_batch.generators input_batch.req_id_to_index input_batch.remove_request"),
        *_names("discard_request_mask.np"),
    ],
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


def check_methods(scheduler: type) -> None:
    """Partywall's scheduler does not inherit from vLLM's interface, whose defaults would know nothing of shares."""
    needed = [name for name, value in vars(SchedulerInterface).items() if callable(value) and not name.startswith("_")]
    if missing := [name for name in needed if not hasattr(scheduler, name)]:
        raise CannotIsolate(f"vLLM {vllm.__version__} needs {', '.join(missing)} of a scheduler; upgrade Partywall")


def request_with_a_grammar(config: Any) -> Any:
    """Returns a dummy request, which serves to check vLLM's names and to build a compiler."""
    grammar, backend = StructuredOutputsParams(json_object=True), config.structured_outputs_config.backend
    request = Request("partywall", [0], SamplingParams(structured_outputs=grammar), None)
    check("request", request)
    request.sampling_params.structured_outputs._backend = "xgrammar" if backend == "auto" else backend
    return request


def tokenizer_of(manager: Any, config: Any) -> Any:
    """Returns None only if the engine has no tokenizer, in which case it refuses stop strings."""
    check("grammar manager", manager)
    if config.model_config.skip_tokenizer_init:
        return None
    check("grammar manager with a tokenizer", manager)
    return manager.tokenizer


def index_the_vocabulary_once() -> None:
    """Each share's grammar compiler would index it again, and hold the interpreter's lock for far longer than a tick.

    The index follows from the tokenizer alone, and never changes.
    """
    import xgrammar
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    check("xgrammar", xgrammar)
    check("xgrammar backend", XgrammarBackend)
    _remember(xgrammar.TokenizerInfo, "from_huggingface")
    for name in NAMES["xgrammar backend"]:
        _remember(XgrammarBackend, name)


@cache
def _remember(owner: type, name: str) -> None:
    """Make a static method give one result for the same objects and equal keywords."""
    method, known = getattr(owner, name), {}

    def remembering(*objects: Any, **keywords: Any) -> Any:
        key = (*map(id, objects), repr(keywords))
        if key not in known:
            known[key] = method(*objects, **keywords), objects  # Holding the objects stops reuse of their ids.
        return known[key][0]

    setattr(owner, name, staticmethod(remembering))


def compile_grammar(manager: Any, request: Any, start_compiling: Callable[[Any], None]) -> Any:
    """Compile on this thread, and leave the request unchanged. `start_compiling` is the manager's `grammar_init`."""
    manager._use_async_grammar_compilation = False
    double = copy.copy(request)
    double.structured_output_request = copy.copy(request.structured_output_request)
    start_compiling(double)
    return double.structured_output_request.grammar


def stop_finder(tokenizer: Any, request: Any) -> Any:
    """Returns a detokenizer primed with only the prompt's end, which is all that the first token's text needs."""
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


class _AnyChunk:
    """Lets a model with state-space layers read a prompt in chunks of less than a block, whatever the step's budget.

    vLLM does that only if the whole budget is less than a block. Otherwise it waits for a step with room for a block,
    and a share's grant may never leave that room.
    """

    _must_stop = False
    """This is true if the latest chunk could have finished its prompt, but was cut where a state must be saved."""

    def _mamba_block_aligned_split(self: Any, request: Any, tokens: int, local: int = 0, external: int = 0) -> int:
        """`local` and `external` are the tokens of a hit that the request has just had."""
        # What a chunk leaves of the grant must not go to requests that the grant did not price.
        if request in self.running[self.max_num_active_reqs :]:
            return 0
        budget, self.max_num_scheduled_tokens = self.max_num_scheduled_tokens, 0
        chunk: int = Scheduler._mamba_block_aligned_split(self, request, tokens, local, external)
        self.max_num_scheduled_tokens = budget
        could_finish = request.num_computed_tokens + local + external + tokens >= request.num_tokens
        self._must_stop = could_finish and chunk < tokens
        return chunk

    def _clip_prefill_chunk_end(self, request: Any, start: int, tokens: int) -> int:
        """A block may end too near the prompt's end for a drafter or an alignment. Then no chunk would ever do.

        The block wins: a chunk that ran past it would leave a wrong state in the prefix cache. The price is worse
        drafts, or other kernels for the prompt's last token.
        """
        clipped: int = getattr(Scheduler, _CLIP)(self, request, start, tokens)
        return tokens if self._must_stop and not clipped else clipped

    _reserve_prefill_lookahead = _clip_prefill_chunk_end


class _Synchronous(_AnyChunk, Scheduler):  # type: ignore[misc]
    pass


class _Asynchronous(_AnyChunk, AsyncScheduler):  # type: ignore[misc]
    pass


def new_stock(arguments: dict[str, Any], all_blocks: list[Any] | None = None) -> Any:
    """Make a stock scheduler. Given the `blocks_of` another, it makes no blocks of its own, and has none free."""
    plain, for_state = Scheduler, _Synchronous
    if arguments["vllm_config"].scheduler_config.async_scheduling:
        plain, for_state = AsyncScheduler, _Asynchronous
    kind = for_state if arguments["kv_cache_config"].has_mamba_layers else plain
    check("scheduler class", Scheduler)
    if all_blocks:
        arguments = arguments | {"kv_cache_config": dataclasses.replace(arguments["kv_cache_config"], num_blocks=1)}
    stock = kind(**arguments)
    check("scheduler", stock)
    if all_blocks:
        pool = stock.kv_cache_manager.block_pool
        # The list changes in place, since the prefix cache finds blocks in it by id. Block 0 is the pool's null block.
        pool.blocks[1:] = all_blocks[1:]
        pool.num_gpu_blocks = len(all_blocks)
    return stock


def blocks_of(stock: Any) -> list[Any]:
    return list(stock.kv_cache_manager.block_pool.blocks)


def adopt_blocks(pool: Any, blocks: list[Any]) -> None:
    """The blocks must come from some pool's `get_new_blocks`, which has taken them out of that pool's prefix cache."""
    owner = pool.null_block.pool
    for block in blocks:
        block.pool = owner
    pool.free_blocks(blocks)


class Group(NamedTuple):
    """A group is the layers that keep their part of a request in the same blocks."""

    block_size: int
    most_growing: int
    """At most this many blocks hold a request's tokens. A sliding window frees the earlier ones."""
    fixed: int
    """A request of any length may need this many more blocks."""

    def blocks_for(self, tokens: int) -> int:
        return min(-(-tokens // self.block_size), self.most_growing) + self.fixed


def groups_of(stock: Any) -> list[Group]:
    config, managers, groups = stock.vllm_config, stock.kv_cache_manager.coordinator.single_type_managers, []
    for manager, group in zip(managers, stock.kv_cache_config.kv_cache_groups, strict=True):
        check("cache manager", manager)
        # A hit that ends inside a block needs that block and a copy of it.
        copies = int(manager.block_size > stock.hash_block_size)
        if window := manager.max_admission_blocks_per_request:
            groups.append(Group(manager.block_size, window, copies))
        elif isinstance(manager, FullAttentionManager):
            groups.append(Group(manager.block_size, sys.maxsize, copies))
        else:
            # These are state-space layers. vLLM's own count leaves out the state that a step in flight still reads.
            groups.append(Group(manager.block_size, 0, _most_blocks(group, config) + 1 + copies))
    return groups


def _most_blocks(group: Any, config: Any) -> int:
    if RELEASE >= (0, 36):
        return int(group.max_allocated_blocks_per_request(config))
    return int(-(-group.kv_cache_spec.max_memory_usage_bytes(config) // group.kv_cache_spec.page_size_bytes))


def kinds_of_state(kv_cache: Any) -> set[str]:
    """Returns the attention backends of the model's state-space layers."""
    specs = []
    for group in kv_cache.kv_cache_groups:
        check("cache group", group)
        if RELEASE >= (0, 36):
            specs += group.kv_cache_specs.values()
        elif isinstance(group.kv_cache_spec, kv_cache_interface.UniformTypeKVCacheSpecs):
            specs += group.kv_cache_spec.kv_cache_specs.values()
        else:
            specs.append(group.kv_cache_spec)
    return {spec.mamba_type.name for spec in specs if isinstance(spec, kv_cache_interface.MambaSpec)}


def least_chunk(stock: Any) -> int:
    """With fewer tokens than this, vLLM may cut a prompt's next chunk to nothing.

    A chunk ends on the model's alignment. It leaves of the prompt nothing, or as many tokens as the drafter reads
    ahead, and at least two where there is an alignment.
    """
    alignment = stock.prefill_chunk_alignment if RELEASE >= (0, 36) else 1
    return int(alignment - 1 + max(stock.num_prefill_lookahead, 2 if alignment > 1 else 1))


def shortest_cached_prompt(stock: Any) -> int:
    """The shortest cached prompt is a block, plus what vLLM recomputes after a hit: a token, or more for a drafter."""
    if not stock.vllm_config.cache_config.enable_prefix_caching:
        return 1  # No prompt is cached, and a block of state is then as long as the model's context.
    if RELEASE >= (0, 36):
        return int(stock.block_size + max(1, stock.num_hash_lookahead_tokens))
    drops_a_block = RELEASE >= (0, 33) or stock.use_eagle_block_drop
    return int(stock.block_size * (2 if drops_a_block else 1) + max(1, stock.num_prefill_lookahead))


def waiting_in(stock: Any) -> Iterable[Any]:
    return chain(stock.kv_holding_waiting, stock.waiting)


def preempt(stock: Any, request: Any) -> None:
    """Preempt a request as vLLM's own `reset_prefix_cache` does."""
    stock.running.remove(request)
    stock._preempt_request(request, time.monotonic(), drop_stale_output=True)
    if "prev_step_scheduled_req_ids" in NAMES["scheduler"]:
        stock.prev_step_scheduled_req_ids.discard(request.request_id)


def withdraw(stock: Any, request: Any) -> None:
    """The request stays in `stock.requests`, so that the output of a step in flight is dropped and accounted for."""
    if request.status == RequestStatus.RUNNING:
        preempt(stock, request)
    for queue in (stock.kv_holding_waiting, stock.waiting):
        queue.remove_requests([request])


def uses_the_second_runner(config: Any) -> bool:
    """Later releases of vLLM have only the second model runner."""
    return importlib.util.find_spec(FIRST_RUNNER) is None or bool(config.use_v2_model_runner)


def uses_the_rust_front_end() -> bool:
    """`vllm serve` has replaced a value of `auto` with its choice before the engine starts."""
    check("environment", envs)
    return bool(envs.VLLM_USE_RUST_FRONTEND)


def promises_invariance(config: Any, kv_cache: Any) -> bool:
    """Returns whether vLLM is in batch-invariant mode, with only kernels that are known to honour that mode."""
    check("environment", envs)
    attention = config.attention_config
    backend = attention.backend and attention.backend.name
    return bool(
        envs.VLLM_BATCH_INVARIANT
        and SAMPLER_CAN_BE_INVARIANT
        and config.model_config.logprobs_mode.startswith("raw_")
        and (backend == "TRITON_ATTN" or (backend == "FLASH_ATTN" and attention.flash_attn_version == 2))
        and not (attention.backend_per_kind or config.speculative_config or kv_cache.has_mamba_layers)
        and not (config.lora_config or config.model_config.supports_multimodal_inputs)
        and scales_each_row_alone(config)
    )


def scales_each_row_alone(config: Any) -> bool:
    """Returns whether the quantisation surely never scales one request's activations by another's largest value."""
    if not (method := config.quant_config):
        return True
    if (
        config.model_config.is_moe
        or method.get_name() not in (*_WEIGHTS_ONLY, "fp8")
        or method.online_quantization_config
    ):
        return False
    return method.get_name() != "fp8" or method.activation_scheme == "static" or method.weight_block_size is not None


def longest_beside_drafts(config: Any) -> int:
    """The first model runner stops drafting for every request once any one has no room left for its drafts."""
    if not config.speculative_config or uses_the_second_runner(config):
        return sys.maxsize
    return int(config.model_config.max_model_len - config.num_speculative_tokens - 1)
