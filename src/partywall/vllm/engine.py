"""The engine as the dispatcher sees it: a stock scheduler for each share, and the blocks that they divide."""

import threading
from bisect import bisect_right
from collections import deque
from typing import Any

from vllm.v1.metrics.stats import SchedulerStats

from partywall.controls.shares.core.table import POOL, Capacity, Table
from partywall.vllm import internals
from partywall.vllm.grammars import Compiler
from partywall.vllm.merging import unknown_fields
from partywall.vllm.share import StockShare


class StockEngine:
    """Implements the dispatcher's `Schedulers`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those that vLLM gives a scheduler."""
        self._arguments, self._config = arguments, arguments["vllm_config"]
        manager = arguments["structured_output_manager"]
        self.tokenizer = internals.tokenizer_of(manager, self._config)
        internals.index_the_vocabulary_once()
        self._compilers = {POOL: Compiler(manager, self._config)}
        self._prepared: deque[dict[str, StockShare]] = deque()
        """Each table that is yet to start has an item here, with the shares that it adds."""
        self._promised, self._lock = {POOL}, threading.Lock()
        self.shares = {POOL: StockShare(internals.new_stock(arguments))}
        self.retired: list[StockShare] = []
        """These shares are gone, but may still have ended requests to report to the workers."""
        stock, drafts = self.shares[POOL].stock, self._config.speculative_config
        sequences = min(stock.max_num_running_reqs, stock.max_num_active_reqs)
        draft_slots = drafts.max_num_new_slots_for_drafting * sequences if drafts else 0
        tokens = min(stock.max_num_scheduled_tokens, self._config.scheduler_config.max_num_batched_tokens - draft_slots)
        # Block 0 is vLLM's null block.
        self.whole = Capacity(arguments["kv_cache_config"].num_blocks - 1, sequences, tokens)
        self._blocks, self._groups = internals.blocks_of(stock), internals.groups_of(stock)
        self.drafts: int = stock.num_spec_tokens
        self._headroom = stock.num_lookahead_tokens + stock.num_spec_tokens
        self._least_chunk = internals.least_chunk(stock)
        self.block = internals.shortest_cached_prompt(stock)
        unknown = ", ".join(unknown_fields())
        self.cannot_join = (
            f"this vLLM has fields that cannot be joined ({unknown}); use `batches: apart`" if unknown else None
        )
        self.is_invariant = not unknown and internals.promises_invariance(self._config, arguments["kv_cache_config"])
        internals.check("statistics", SchedulerStats())
        self.prepare(None)
        self.resize(None, {POOL: self.whole})

    def queue(self, share: str) -> StockShare:
        return self.shares[share]

    def tokens_in(self, part: Capacity) -> int:
        """Returns the longest request that surely fits these blocks. It may be longer than the model's context."""

        def blocks_for(tokens: int) -> int:
            return sum(group.blocks_for(tokens + self._headroom) for group in self._groups)

        # A model may have no layer whose blocks keep growing.
        context = self._config.model_config.max_model_len
        most = max(context + 1, *(part.blocks * group.block_size for group in self._groups))
        if part.tokens < self._least_chunk:
            most = part.tokens  # A longer prompt could never be read.
        return bisect_right(range(1, most + 1), part.blocks, key=blocks_for)

    def compiler(self, share: str) -> Compiler:
        """vLLM's input thread calls this. A share that does not exist gets a compiler that nobody else will use."""
        return self._compilers.get(share) or self._new_compiler()

    def prepare(self, table: Table | None) -> None:
        names = {POOL, *(table.shares if table else ())}
        compilers = {name: self._new_compiler() for name in sorted(names - self._promised)}
        added = {name: self._new_share(compiler) for name, compiler in compilers.items()}
        with self._lock:
            self._promised = names
            self._compilers |= compilers
            self._prepared.append(added)

    def resize(self, table: Table | None, parts: dict[str, Capacity]) -> None:
        spare: list[Any] = []
        with self._lock:
            added = self._prepared.popleft()
            needed = set(parts).union(*self._prepared)
            self._compilers = {name: compiler for name, compiler in self._compilers.items() if name in needed}
        for name, share in list(self.shares.items()):
            kept = parts[name].blocks if name in parts else 0
            spare += share.give_blocks(max(0, share.blocks - kept))
            if name not in parts:
                self.retired.append(self.shares.pop(name))
        for name, part in parts.items():
            share = self.shares.get(name) or self.shares.setdefault(name, added[name])
            missing, share.most_tokens = part.blocks - share.blocks, part.tokens
            share.take_blocks(spare[:missing])
            del spare[:missing]
            speculates = name == POOL or bool(table and table.shares[name].speculates)
            # For a share with every block, vLLM has already checked that the longest request fits, and more exactly.
            tokens = self.tokens_in(part) if part != self.whole else self._config.model_config.max_model_len + 1
            share.set_limits(part.sequences, min(tokens, internals.longest_beside_drafts(self._config)), speculates)

    def _new_compiler(self) -> Compiler:
        return Compiler(type(self._compilers[POOL].manager)(self._config), self._config)

    def _new_share(self, compiler: Compiler) -> StockShare:
        arguments = self._arguments | {"structured_output_manager": compiler.manager}
        return StockShare(internals.new_stock(arguments, self._blocks))
