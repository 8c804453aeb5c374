"""The engine as the dispatcher sees it: a stock scheduler for each share, and the blocks that they divide."""

import threading
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from partywall.isolation.shares import POOL, Capacity, Table
from partywall.vllm.share import StockShare


class StockEngine:
    """Implements the dispatcher's `Engine`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those that vLLM gives a scheduler."""
        self._arguments, self._config = arguments, arguments["vllm_config"]
        self._grammars = {POOL: arguments["structured_output_manager"]}
        self._grammars_lock = threading.Lock()
        self.shares = {POOL: self._new_share(POOL)}
        self.retired: list[StockShare] = []
        """Shares that are gone, and may still have ended requests to tell the workers of."""
        stock, drafts = self.shares[POOL].stock, self._config.speculative_config
        sequences = min(stock.max_num_running_reqs, stock.max_num_active_reqs)
        draft_slots = drafts.max_num_new_slots_for_drafting * sequences if drafts else 0
        tokens = min(stock.max_num_scheduled_tokens, self._config.scheduler_config.max_num_batched_tokens - draft_slots)
        # Block 0 is vLLM's null block.
        self.whole = Capacity(arguments["kv_cache_config"].num_blocks - 1, sequences, tokens)
        self._block_sizes = [group.block_size for group in stock.kv_cache_manager.coordinator.single_type_managers]
        self.drafts: int = stock.num_spec_tokens
        self._headroom = stock.num_lookahead_tokens + stock.num_spec_tokens
        self._watermark = getattr(stock.kv_cache_manager, "watermark_blocks", 0)
        self.shares[POOL].take_blocks(list(range(1, self.whole.blocks + 1)))
        self.resize(None, {POOL: self.whole})

    def queue(self, share: str) -> StockShare:
        return self.shares[share]

    def tokens_in(self, part: Capacity) -> int:
        """The longest request that surely fits these blocks, where every group of layers keeps all of it."""
        largest = max(self._block_sizes)
        blocks_for_largest = sum(-(-largest // size) for size in self._block_sizes)
        return int(max(0, (part.blocks - self._watermark) // blocks_for_largest * largest - self._headroom))

    def grammars(self, share: str) -> Any:
        """Each share compiles on threads of its own, into a cache of its own. Called from vLLM's input thread too."""
        with self._grammars_lock:
            if share not in self._grammars:
                self._grammars[share] = type(self._grammars[POOL])(self._config)
            return self._grammars[share]

    def resize(self, table: Table | None, parts: dict[str, Capacity]) -> None:
        spare: list[int] = []
        for name, share in list(self.shares.items()):
            kept = parts[name].blocks if name in parts else 0
            spare += share.give_blocks(max(0, share.blocks - kept))
            if name not in parts:
                self.retired.append(self.shares.pop(name))
        for name, part in parts.items():
            share = self.shares.get(name) or self.shares.setdefault(name, self._new_share(name))
            missing = part.blocks - share.blocks
            share.take_blocks(spare[:missing])
            del spare[:missing]
            speculates = name == POOL or bool(table and table.shares[name].speculates)
            # With every block, vLLM has checked that the longest request fits, and knows better how.
            tokens = self.tokens_in(part) if part != self.whole else self._config.model_config.max_model_len + 1
            share.set_limits(part.sequences, tokens, speculates)

    def _new_share(self, name: str) -> StockShare:
        kind = AsyncScheduler if self._config.scheduler_config.async_scheduling else Scheduler
        return StockShare(kind(**self._arguments | {"structured_output_manager": self.grammars(name)}))
