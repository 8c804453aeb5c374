"""The engine settings under which the scheduler refuses to start, since shares could not keep tenants apart."""

import os
from collections.abc import Iterator
from typing import Any

from partywall.vllm.internals import has_one_scale_for_the_batch, uses_the_second_runner
from partywall.vllm.settings import CannotIsolate


def refuse_what_is_shared(config: Any, kv_cache: Any) -> None:
    if found := list(_shared(config, kv_cache)):
        raise CannotIsolate("Partywall's shares cannot isolate " + "; nor ".join(found))


def _shared(config: Any, kv_cache: Any) -> Iterator[str]:
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    if config.lora_config:
        yield "LoRA adapters, whose slots all requests share (--enable-lora)"
    if model.supports_multimodal_inputs or model.is_encoder_decoder:
        yield "images, audio or video, whose encoder cache all requests share (pass --language-model-only)"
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
    if parallel.enable_expert_parallel or parallel.data_parallel_size > 1:
        yield "experts across ranks, which step together (--enable-expert-parallel, or data parallelism with experts)"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism (--decode-context-parallel-size, --prefill-context-parallel-size)"
    if os.environ.get("VLLM_V1_USE_OUTLINES_CACHE") == "1":
        yield "grammars that are cached on disk for all requests (VLLM_V1_USE_OUTLINES_CACHE)"
    if kv_cache.has_mamba_layers:
        yield "state-space layers, whose chunks must be whole blocks"
    limits = config.scheduler_config
    if limits.max_num_queued_reqs is not None or limits.max_num_queued_tokens is not None:
        yield "a limit that counts all tenants' requests together (--max-num-queued-reqs, --max-num-queued-tokens)"
    if has_one_scale_for_the_batch(config):
        yield (
            "quantisation with one dynamic scale for the whole batch, which lets one request's content move another's "
            "output (use a checkpoint with scales that are static, by block or by token)"
        )
    if drafts and drafts.method != "ngram" and not uses_the_second_runner(config):
        yield "a drafter in vLLM's first model runner, which stops for all when any one sequence is long"
    if not config.scheduler_config.enable_chunked_prefill:
        yield "whole prompts in one step (--no-enable-chunked-prefill)"
    if drafts and drafts.method == "suffix":
        yield "the `suffix` drafter, which learns from every request"
    if drafts and (drafts.num_speculative_tokens_per_batch_size or drafts.enable_adaptive_verification):
        yield "drafts whose length follows the batch (num_speculative_tokens_per_batch_size, adaptive verification)"
