"""The engine settings under which the scheduler refuses to start, since shares could not keep tenants apart."""

import os
from collections.abc import Iterator
from typing import Any

from partywall.vllm import internals
from partywall.vllm.settings import CannotIsolate

# vLLM does not clear a block of state for its next owner. These backends ignore what is in it. `LINEAR` takes a first
# chunk of one token for a step of a reply, and starts from the last owner's state.
_STATE_THAT_STARTS_EMPTY = {"GDN_ATTN", "MAMBA1", "MAMBA2", "SHORT_CONV"}


def refuse_what_is_shared(config: Any, kv_cache: Any) -> None:
    internals.check("configuration", config)
    internals.check("cache configuration", kv_cache)
    if found := list(_shared(config, kv_cache)):
        raise CannotIsolate("Partywall's shares cannot isolate " + "; nor ".join(found))


def _shared(config: Any, kv_cache: Any) -> Iterator[str]:
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    if model.is_encoder_decoder:
        yield "an encoder-decoder model, whose whole input is encoded in one step"
    if model.supports_multimodal_inputs and model.multimodal_config.mm_processor_cache_gb:
        yield "a cache of processed media that all requests share (VLLM_PLUGINS must include partywall)"
    if model.runner_type != "generate" or model.is_diffusion:
        yield "a pooling or diffusion model, whose requests carry no stamp"
    if config.kv_transfer_config or config.ec_transfer_config or config.aux_output_config.enabled:
        yield "a connector, which works outside the step (--kv-transfer-config, --kv-offloading-size and the like)"
    if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
        yield "KV events, which publish every share's cache (--kv-events-config)"
    if parallel.pipeline_parallel_size > 1:
        yield "pipeline stages, which hold several steps at once (--pipeline-parallel-size)"
    elif config.max_concurrent_batches > 2:
        yield "more than two steps at once, since one share's grammar would drain them (--async-scheduling-depth)"
    # Without experts, each data-parallel rank is an engine of its own, and sees a size of 1.
    if parallel.data_parallel_size > 1 or parallel.enable_elastic_ep:
        yield "experts across data-parallel ranks, which step together (--data-parallel-size, --enable-elastic-ep)"
    if parallel.enable_eplb:
        yield "experts that are moved between devices by the load of all requests (--enable-eplb)"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism (--decode-context-parallel-size, --prefill-context-parallel-size)"
    if os.environ.get("VLLM_V1_USE_OUTLINES_CACHE") == "1":
        yield "grammars that are cached on disk for all requests (VLLM_V1_USE_OUTLINES_CACHE)"
    if kv_cache.hisparse_host_num_blocks:
        yield "KV blocks in the host's memory, which are not divided among the shares (HiSparse)"
    if kinds := sorted(internals.kinds_of_state(kv_cache) - _STATE_THAT_STARTS_EMPTY):
        yield f"state-space layers that may start from the state of a block's last owner ({', '.join(kinds)})"
    if config.mamba_config.enable_stochastic_rounding:
        yield "state that is rounded with one random generator for all (--enable-mamba-cache-stochastic-rounding)"
    if internals.uses_the_rust_front_end():
        yield "requests through the Rust front end, which loads no plug-in to carry marks (VLLM_USE_RUST_FRONTEND)"
    limits = config.scheduler_config
    if limits.stream_interval > 1:
        yield "outputs that are held back for several steps, since each needs its own mark (--stream-interval)"
    if limits.max_num_queued_reqs is not None or limits.max_num_queued_tokens is not None:
        yield "a limit that counts all tenants' requests together (--max-num-queued-reqs, --max-num-queued-tokens)"
    if not internals.uses_the_second_runner(config):
        yield from _shared_in_the_first_runner(config, kv_cache)
    if not config.scheduler_config.enable_chunked_prefill:
        yield "whole prompts in one step (--no-enable-chunked-prefill)"
    if drafts and drafts.method == "suffix":
        yield "the `suffix` drafter, which learns from every request"
    if drafts and (drafts.num_speculative_tokens_per_batch_size or drafts.enable_adaptive_verification):
        yield "drafts whose length follows the batch (num_speculative_tokens_per_batch_size, adaptive verification)"


def _shared_in_the_first_runner(config: Any, kv_cache: Any) -> Iterator[str]:
    """The first runner carries what it knows of a request's last token only into the very next pass."""
    drafts = config.speculative_config
    if config.scheduler_config.async_scheduling:
        yield "asynchronous scheduling in vLLM's first model runner (pass --no-async-scheduling)"
    if config.reasoning_config and len(config.reasoning_config.reasoning_end_token_ids or ()) > 1:
        yield "reasoning that ends with several tokens in vLLM's first model runner (--reasoning-config)"
    if drafts and kv_cache.has_mamba_layers:
        yield "drafts for state-space layers in vLLM's first model runner (--speculative-config)"
    elif drafts and drafts.method != "ngram":
        yield "a drafter in vLLM's first model runner, which stops for all when any one sequence is long"
