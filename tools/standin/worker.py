"""A vLLM worker with no model. Its steps queue, and take as long as `device` says."""

import os
import time
from itertools import accumulate
from pathlib import Path

import numpy
import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from tools.standin.cost import KV_TOKENS
from tools.standin.device import FOLDER_VARIABLE, PID_FILE, OptionsReader, Timeline
from tools.standin.sampler import Sampler, Sequence

logger = init_logger("vllm.standin")


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self._output, self._ready_at, self.was_read = output, ready_at, False

    def get_output(self):
        time.sleep(max(0, self._ready_at - time.monotonic()))
        self.was_read = True
        return self._output

    def get_kv_connector_output(self):
        """There is no connector."""


class Worker(WorkerBase):
    def init_device(self):
        folder = Path(os.environ[FOLDER_VARIABLE])
        # It stays open, which is how the launcher knows that the id is still this process's.
        os.write(os.open(folder / PID_FILE, os.O_WRONLY | os.O_CREAT), str(os.getpid()).encode())
        self._reader, self._timeline = OptionsReader(folder), Timeline()
        self._sequences, self._with_grammars, self._due, self._pending = {}, set(), {}, None
        block_size = self.cache_config.block_size
        self._spec = kv.AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)

    def load_model(self, **_):
        tokenizer = cached_tokenizer_from_config(self.model_config)
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        self._sampler = Sampler(texts, special, tokenizer.eos_token_id, self.model_config.seed)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        return {"layers.0": kv.KVCacheLayerConfig(manager, self._spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return KV_TOKENS // self._spec.block_size * self._spec.page_size_bytes

    def initialize_from_config(self, kv_cache_config):
        """Nothing is allocated."""

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self):
        """There is none."""

    def execute_model(self, step):
        """Queues the step behind the last one, and returns at once."""
        for name in step.finished_req_ids:
            self._sequences.pop(name, None)
        cached = step.scheduled_cached_reqs
        before = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        # A request that resumes after preemption comes as a new one.
        for new in step.scheduled_new_reqs:
            self._sequences[new.req_id], before[new.req_id] = _sequence_of(new), new.num_computed_tokens
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        if self._pending and not self._pending.was_read:
            logger.info_once("Steps overlap: one was queued before the output of the last was read.")
        counts, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        self._names, self._options = list(counts), self._reader.read()
        self._due = {
            name: len(drafts.get(name, ()))
            for name, count in counts.items()
            if before[name] + count >= self._sequences[name].length
        }
        attention = sum(count * (before[name] + count // 2) for name, count in counts.items())
        chunks = [count for name, count in counts.items() if count > 1 + len(drafts.get(name, ()))]
        self._round(counts, chunks)
        work = step.total_num_scheduled_tokens, sum(before.values()), attention, len(chunks)
        self._ready_at = self._timeline.queue(self._options, time.monotonic(), *work)
        return None

    def sample_tokens(self, grammar):
        masks = {}
        if grammar:
            # Each request has a row for its next token, and one for each draft.
            rows = grammar.grammar_bitmask[:: 1 + self.vllm_config.num_spec_tokens_for_verification]
            masks = dict(zip(grammar.structured_output_request_ids, rows, strict=True))
        self._with_grammars = set(masks)
        tokens = [self._sample(name, masks.get(name)) for name in self._names]
        output = ModelRunnerOutput(req_ids=self._names, sampled_token_ids=tokens, logprobs=self._logprobs(tokens))
        self._pending = Pending(output, self._ready_at)
        return self._pending

    def take_draft_token_ids(self):
        """Placeholders, as vLLM's own runner gives where no grammar must check them."""
        drafts = self.vllm_config.num_speculative_tokens
        names = [name for name in self._due if name in self._sequences]
        return DraftTokenIds(names, [[] if name in self._with_grammars else [-1] * drafts for name in names])

    def _round(self, counts, chunks):
        """A request that is alone in its pass is computed exactly."""
        options, shape = self._options, None
        if options.follows_batch and not envs.VLLM_BATCH_INVARIANT:
            shape = len(counts), sum(counts.values())
        elif options.varies_at_chunk in chunks:
            shape = options.varies_at_chunk
        for name in counts if len(counts) > 1 else ():
            self._sequences[name].round(shape)

    def _logprobs(self, tokens):
        """Each row has the sampled token, which is also every one of the likeliest."""
        sequences = [self._sequences[name] for name in self._names]
        if not (asked := [each.logprobs for each in sequences if each.logprobs is not None]):
            return None
        ids = numpy.array([token for own in tokens for token in own], dtype=numpy.int32)
        values = numpy.array([each.logprob for each, own in zip(sequences, tokens, strict=True) for _ in own])
        columns = (numpy.repeat(column[:, None], 1 + max(asked), axis=1) for column in (ids, values.astype("float32")))
        return LogprobsLists(*columns, numpy.ones_like(ids), list(accumulate(map(len, tokens), initial=0)))

    def _sample(self, name, mask):
        if name not in self._due:
            return []
        return self._sampler.sample(self._options, self._sequences[name], self._due[name], mask)


def _sequence_of(new):
    sampling = new.sampling_params
    return Sequence(
        prompt_hash=hash(tuple(new.prompt_token_ids)),
        seed=sampling.seed,
        is_greedy=sampling.temperature == 0,
        length=len(new.prefill_token_ids),
        logprobs=sampling.logprobs,
    )
