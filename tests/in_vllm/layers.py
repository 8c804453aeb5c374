"""Engines whose models have state-space layers or sliding windows, over vLLM's real managers of their blocks."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests.in_vllm.engine import IS_OLDEST, Engine, Worker, configuration

WINDOW = 64
_STRIDE = 29


@dataclass(frozen=True)
class Model:
    groups: tuple[str, ...]
    """Each is "full", "window" or "state"."""
    block: int = 16
    hashed: int | None = None
    """If it is less than `block`, a hit can end inside a block."""
    checkpoints: bool = False
    """Whether a state-space layer can save a state from the middle of a chunk."""
    alignment: int = 1
    state_kind: str = "GDN_ATTN"
    has_experts: bool = False
    step_tokens: int = 2048

    def group(self, number):
        kind, name = self.groups[number], f"layer {number}"
        if kind == "state":
            backend = MambaAttentionBackendEnum[self.state_kind]
            shape = {"block_size": self.block, "shapes": ((1,),), "dtypes": (torch.float32,), "mamba_type": backend}
        else:
            shape = {"block_size": self.block, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
        if IS_OLDEST:
            spec, settings = {
                "full": (kv.FullAttentionSpec, {}),
                "window": (kv.SlidingWindowSpec, {"sliding_window": WINDOW}),
                "state": (kv.MambaSpec, {"mamba_cache_mode": "align"}),
            }[kind]
            return kv.KVCacheGroupSpec([name], spec(**shape, **settings))
        state = {"enable_prefix_caching": True, "prefill_chunk_alignment": self.alignment}
        if self.checkpoints:
            state |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 16}
        spec, manager = {
            "full": (kv.AttentionSpec, managers.FullAttentionManager.config()),
            "window": (kv.AttentionSpec, managers.SlidingWindowManager.config(sliding_window=WINDOW)),
            "state": (kv.MambaSpec, managers.MambaManager.config(**state)),
        }[kind]
        return kv.KVCacheGroup({name: spec(**shape)}, manager, self.block)

    def engine(self, blocks, **mode):
        config = configuration(**mode)
        config.cache_config.block_size = self.block
        config.scheduler_config.max_num_batched_tokens = self.step_tokens
        config.scheduler_config.max_num_scheduled_tokens = None
        config.parallel_config.enable_expert_parallel = self.has_experts
        if IS_OLDEST and "state" in self.groups:
            config.cache_config.mamba_cache_mode = "align"
        groups = [self.group(number) for number in range(len(self.groups))]
        zeroing = {} if IS_OLDEST else {"needs_kv_cache_zeroing": "state" in self.groups}
        retention = config.cache_config.prefix_cache_retention_interval
        cache = kv.KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=retention, **zeroing)
        sizes = {"block_size": self.block, "hash_block_size": self.hashed or self.block}
        engine = Engine(config, blocks, kv_cache_config=cache, **sizes)
        engine.worker = LayeredWorker(self)
        return engine


class LayeredWorker(Worker):
    """Checks that whatever a request reads, in any group, was written by its own share for the same tokens.

    A request's name is its share, a slash and anything.
    """

    def __init__(self, model):
        super().__init__()
        self.model, self.prompts, self.tables, self.memory = model, {}, {}, defaultdict(dict)
        self.steps = []

    def execute(self, step):
        self.steps.append(step)
        for new in step.scheduled_new_reqs:
            self.tables[new.req_id] = [list(blocks) for blocks in new.block_ids]
        cached = step.scheduled_cached_reqs
        for name, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if name in getattr(cached, "resumed_req_ids", ()):
                self.tables[name] = [[] for _ in self.model.groups]
            for table, blocks in zip(self.tables[name], added or (), strict=False):
                table += blocks
        for block in step.new_block_ids_to_zero or ():
            self.memory[block].clear()
        for copy in step.kv_cache_block_copies or ():
            self.memory[copy.dst_block_id] = dict(self.memory[copy.src_block_id])
        self._checkpoints = getattr(step, "mamba_prefill_checkpoints", None) or {}
        return super().execute(step)

    def _use_cache(self, request_id, start, end):
        tokens, size, share = self.tokens[request_id], self.model.block, request_id.partition("/")[0]
        for group, (kind, table) in enumerate(zip(self.model.groups, self.tables[request_id], strict=True)):
            if kind == "state":
                if start:
                    assert self.memory[table[(start - 1) // size]] == {"state": (share, group, tokens[:start])}
                self.memory[table[(end - 1) // size]] = {"state": (share, group, tokens[:end])}
                if checkpoint := self._checkpoints.get(group, {}).get(request_id):
                    offset, block = checkpoint
                    self.memory[block] = {"state": (share, group, tokens[: start + offset])}
                continue
            first = max(0, start - WINDOW + 1) if kind == "window" else 0
            for at in range(first, start, _STRIDE):
                assert self.memory[table[at // size]].get(at % size) == (share, group, tokens[at])
            for at in range(start, end):
                self.memory[table[at // size]][at % size] = (share, group, tokens[at])
