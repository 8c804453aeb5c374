"""vLLM's own scheduler and configuration classes, in virtual time, with a worker that makes its outputs up."""

import json
import os
import random
import socket
import zlib
from collections import defaultdict, deque
from itertools import accumulate

import numpy
import torch
import vllm
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

import partywall.vllm
from partywall.controls.shares.core.messages import Order, Proposal, Stamp, Status
from partywall.controls.shares.core.step_cost import StepCost
from partywall.controls.shares.core.table import Share, Table
from partywall.controls.shares.seal import Seal

IS_OLDEST = vllm.__version__.startswith("0.32.")
SECRET = "a secret for the tests in vLLM"
SEAL = Seal(SECRET.encode())
BLOCK, TICK, START, DRAFTS = 16, 10_000, 10**15, 3
GRACE = 10**9
COST = StepCost(1.0, 0.0, 0.02, 0.05, 1e-4, 1e-6)


def table(joined=False, speculating=(), **fractions):
    """Its grace is so long that no step stalls."""
    shares = {name: Share(part, name in speculating) for name, part in fractions.items()}
    return Table(TICK, COST, shares, GRACE, joined=joined)


class VirtualClock:
    time = START

    def now(self):
        return self.time

    def sleep_until(self, moment):
        self.time = max(self.time, moment)


def configuration(asynchronous=False, drafts=False, tokenizer=False, sequences=64):
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)
    model = ModelConfig(
        os.environ["CHECKPOINT"], dtype="float32", max_model_len=2048, skip_tokenizer_init=not tokenizer
    )
    limits = {"max_num_seqs": sequences, "max_num_batched_tokens": 2048, "max_model_len": 2048}
    config = VllmConfig(
        model_config=model,
        scheduler_config=SchedulerConfig(**limits, is_encoder_decoder=False, async_scheduling=False),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
        speculative_config=SpeculativeConfig(method="ngram", num_speculative_tokens=DRAFTS) if drafts else None,
        device_config=DeviceConfig("cpu"),
    )
    config.scheduler_config.async_scheduling = asynchronous
    # The oldest release has two model runners, and only the second may schedule asynchronously.
    if asynchronous:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    return config


def full_attention(config):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if IS_OLDEST:
        single_type_kv_cache_manager.register_all_kvcache_specs(config)
        return kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))
    manager = single_type_kv_cache_manager.FullAttentionManager
    return kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, kv.ManagerConfig(manager, manager.Params()), BLOCK)


def next_token(tokens):
    return 1000 + zlib.crc32(repr(tokens[-4:] + tokens[:1]).encode()) % 20_000


def prompt(seed, length):
    return random.Random(seed).choices(range(1000, 20_000), k=length)


def alone(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[-count:]


def logprobs_of(sampled):
    """Each token's is the negative of its id, so that a row tells whose it is."""
    ids = numpy.array([token for tokens in sampled for token in tokens], dtype=int).reshape(-1, 1)
    return LogprobsLists(ids, -ids.astype(float), ids[:, 0], list(accumulate(map(len, sampled), initial=0)))


class Worker:
    """Keeps what a real one would, and checks that every block that a request reads holds that request's tokens."""

    def __init__(self):
        self.tokens, self.blocks, self.cache = {}, {}, {}
        self.features, self.images, self.encodings = {}, set(), []
        self.batches = defaultdict(list)
        """For each request, all that a kernel's rounding could follow in each of its forward passes."""

    def execute(self, step):
        for request_id in step.finished_req_ids:
            self.tokens.pop(request_id, None)
        for name in step.free_encoder_mm_hashes:
            self.images.remove(name)
        for new in step.scheduled_new_reqs:
            self.features[new.req_id] = new.mm_features
        encoded = [self.features[name][i] for name, each in step.scheduled_encoder_inputs.items() for i in each]
        self.images |= {image.identifier for image in encoded}
        self.encodings += [(set(step.scheduled_encoder_inputs), len(encoded))] * bool(encoded)
        done, cached = {}, step.scheduled_cached_reqs
        for new in step.scheduled_new_reqs:
            known = getattr(new, "prefill_token_ids", None) or new.prompt_token_ids
            self.tokens[new.req_id], self.blocks[new.req_id] = list(known), list(new.block_ids[0])
            done[new.req_id] = new.num_computed_tokens
        for i, request_id in enumerate(cached.req_ids):
            if request_id in getattr(cached, "resumed_req_ids", ()):
                self.blocks[request_id] = []
                del self.tokens[request_id][self.prompts[request_id] + cached.num_output_tokens[i] :]
            self.blocks[request_id] += cached.new_block_ids[i][0] if cached.new_block_ids[i] else []
            done[request_id] = cached.num_computed_tokens[i]
        shape = *step.num_scheduled_tokens.items(), step.num_common_prefix_blocks if IS_OLDEST else None
        for request_id in done:
            self.batches[request_id].append(shape)
            start, end = done[request_id], done[request_id] + step.num_scheduled_tokens[request_id]
            for image in self.features[request_id] or ():
                place = image.mm_position
                assert image.identifier in self.images or not (
                    place.offset < end and start < place.offset + place.length
                )
        assert done.keys() == step.num_scheduled_tokens.keys()
        assert sum(step.num_scheduled_tokens.values()) == step.total_num_scheduled_tokens <= 2048
        return done

    def sample(self, step, done, grammar):
        rows = dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=True)) if grammar else {}
        sampled = []
        for request_id, count in step.num_scheduled_tokens.items():
            tokens, drafts = self.tokens[request_id], step.scheduled_spec_decode_tokens.get(request_id, [])
            start, known = min(done[request_id], len(tokens) - 1), len(tokens)
            if start + count >= known:
                for draft in [*drafts, None]:
                    tokens.append(self._allowed(rows[request_id]) if request_id in rows else next_token(tokens))
                    if draft not in (tokens[-1], -1):
                        break
            self._use_cache(request_id, start, min(start + count, len(tokens) - (len(tokens) > known)))
            sampled.append(tokens[known:])
        ids = list(step.num_scheduled_tokens)
        index = {"req_id_to_index": {name: i for i, name in enumerate(ids)}} if IS_OLDEST else {}
        return ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled, logprobs=logprobs_of(sampled), **index)

    def drafts(self, step):
        """All of them right."""
        ids, proposed = list(step.num_scheduled_tokens), []
        for request_id in ids:
            tokens = list(self.tokens[request_id])
            for _ in range(DRAFTS):
                tokens.append(next_token(tokens))
            proposed.append(tokens[-DRAFTS:])
        return DraftTokenIds(ids, proposed)

    def _allowed(self, row):
        return int(numpy.flatnonzero(numpy.unpackbits(row.view(numpy.uint8), bitorder="little"))[-1])

    def _use_cache(self, request_id, start, end):
        tokens, blocks = self.tokens[request_id], self.blocks[request_id]
        for position in range(0, start, 7):
            assert self.cache[blocks[position // BLOCK], position % BLOCK] == tokens[position]
        for position in range(start, end):
            self.cache[blocks[position // BLOCK], position % BLOCK] = tokens[position]


class Engine:
    """Calls the scheduler in the order of `EngineCore.step`, or of `step_with_batch_queue`."""

    def __init__(self, config, blocks=400, **arguments):
        """`arguments` take the place of those that the scheduler of a model with full attention gets."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        os.environ.update(PARTYWALL_SECRET=SECRET, PARTYWALL_CONTROL=f"127.0.0.1:{self.port}")
        config.cache_config.num_gpu_blocks = blocks
        init_none_hash(sha256)
        self.clock, self.worker, self.config = VirtualClock(), Worker(), config
        self.grammars = StructuredOutputManager(config)
        statistics = "log_stats" if IS_OLDEST else "collect_stats"
        cache = kv.KVCacheConfig(blocks, [], [full_attention(config)])
        self._hasher = get_request_block_hasher(arguments.get("hash_block_size", BLOCK), sha256)
        self.scheduler = partywall.vllm.Scheduler(
            clock=self.clock,
            vllm_config=config,
            structured_output_manager=self.grammars,
            include_finished_set=True,
            **{"kv_cache_config": cache, "block_size": BLOCK, statistics: True} | arguments,
        )
        self.worker.prompts, self.grace, self.noise = {}, GRACE, [100, 200, 400]
        self.outputs, self.logprobs, self.statistics = defaultdict(list), defaultdict(list), []
        self._unsettled, self._events, self._noise = deque(), [], random.Random(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()

    def tell(self, hang_ups=(), **proposal):
        order = Order(self.clock.time, "", Proposal(**proposal) if proposal else None, hang_ups)
        return SEAL.open(Status, self.scheduler._port.answer(SEAL.close(order))[1])

    def at(self, time, action, *arguments, **keywords):
        self._events.append((START + time, lambda: action(*arguments, **keywords)))

    def request(self, name, share, not_before, prompt, tokens, looks_up=False, sender="", images=(), **parameters):
        stamp = (
            {}
            if share is None
            else {"partywall": SEAL.write_stamp(Stamp(name, share, START + not_before, looks_up, sender=sender))}
        )
        sampling = SamplingParams(max_tokens=tokens, extra_args=stamp, **parameters)
        sampling.update_from_generation_config({}, 2)
        request = Request(name, prompt, sampling, None, mm_features=list(images), block_hasher=self._hasher)
        self.worker.prompts[name] = len(prompt)
        if request.use_structured_output:
            sampling.structured_outputs._backend = "xgrammar"
            self.grammars.grammar_init(request)
            request.structured_output_request._grammar.result()
        self.scheduler.add_request(request)

    def run(self):
        events = deque(sorted(self._events, key=lambda event: event[0]))
        self._events = []
        while events or self.scheduler.has_requests() or self._unsettled:
            if events and not (self.scheduler.has_requests() or self._unsettled):
                self.clock.sleep_until(events[0][0])
            while events and events[0][0] <= self.clock.time:
                events.popleft()[1]()
            self.step()
        return self

    def step(self):
        scheduler = self.scheduler
        if not scheduler.has_requests():
            self._settle()
            return
        step = scheduler.schedule(False)
        assert step.num_spec_tokens_to_schedule == self.config.num_speculative_tokens
        done = self.worker.execute(step)
        if step.pending_structured_output_tokens:
            self._settle()
        output = self.worker.sample(step, done, scheduler.get_grammar_bitmask(step))
        # Steps take any time, some far longer than a tick.
        self.clock.time += self._noise.choice(self.noise) * len(done)
        self._settle()
        self._unsettled.append((step, output))
        if not self.config.scheduler_config.async_scheduling:
            self._settle()
            if self.config.speculative_config:
                scheduler.update_draft_token_ids(self.worker.drafts(step))

    def _settle(self):
        for outputs in self.scheduler.update_from_output(*self._unsettled.pop()).values() if self._unsettled else ():
            self.statistics += filter(None, [outputs.scheduler_stats])
            for index, output in enumerate(outputs.outputs):
                packed = getattr(outputs, "packed_logprobs", None)
                if rows := packed.slice_request(index) if packed else getattr(output, "new_logprobs", None):
                    self.logprobs[output.request_id] += rows.logprobs[:, 0].tolist()
                mark = json.loads((output.trace_headers or {}).get("partywall", "{}"))
                # As the start of its step. No tenant sees the rest.
                mark |= (
                    {"time": mark["time"] - self.grace - self.scheduler._dispatcher.clock.lead - TICK} if mark else {}
                )
                for unseen in ("scheduler", "cutoff", "misses"):
                    mark.pop(unseen, None)
                self.outputs[output.request_id].append((mark, list(output.new_token_ids), output.finish_reason))

    def tokens(self, name):
        return [token for _, tokens, _ in self.outputs[name] for token in tokens]
