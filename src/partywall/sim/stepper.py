"""The steps of a simulated engine: the product's dispatcher, over simulated schedulers.

It never waits and reads no clock. Times are microseconds. With no table it runs freely, as a stock engine does.
"""

from collections.abc import Callable, Iterator

from partywall.controls.shares.core.constants import GRAMMAR_BURST_SECONDS
from partywall.controls.shares.core.dispatch import Dispatcher, Step
from partywall.controls.shares.core.messages import Mark
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL, Capacity
from partywall.sim.batcher import Batchers, Sequence

# Steps that are taken at once are all priced as the first, though the contexts grow, so their number is capped.
_MOST_STEPS_AT_ONCE = 32


class Stepper:
    """A step is `next_time`, then `begin`, then one of `settle` and `settle_with_marks`."""

    def __init__(self, cost: Callable[[Work], float], whole: Capacity, block: int, name: str = "simulated") -> None:
        """`cost` gives a forward pass's milliseconds."""
        self._cost, self.batchers = cost, Batchers(whole, block)
        self.dispatcher = Dispatcher[Sequence](self.batchers, name)
        self.dispatcher.cutoff = -1  # This lets a step start at time 0.
        self.end = 0.0
        self.step = Step[Sequence](0, {}, [], None, 0)

    def next_time(self, now: float) -> int:
        return self.dispatcher.next_time(int(now))

    def begin(self, time: int, now: float) -> Work:
        """The step that is due at `time` starts no sooner than `now`, nor before the step before it has ended."""
        self.step = self.dispatcher.step(time)
        passes = [self.step.work] if self.step.is_joined else self.step.works.values()
        self.end = max(time, now, self.end) + 1000 * sum(self._cost(work) for work in passes if work.tokens)
        return self.step.work

    def settle(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that got their first token, and those that finished. It does not visit the others."""
        begun, finished = self._settle_batchers()
        self.dispatcher.finish(int(self.end), [(self.dispatcher.entries[sequence.id], True) for sequence in finished])
        return begun, finished

    def fast_forward(self, until: float) -> None:
        """Call after `settle`. If all requests are the pool's and are decoding, take steps up to `until` at once."""
        dispatcher, table, pool = self.dispatcher, self.dispatcher.table, self.batchers.shares[POOL]
        work = pool.decoding
        if not 0 < work.tokens == self.step.work.tokens == len(dispatcher.entries) or (table and table.tick):
            return
        taken = 1000 * self._cost(work)
        start, length = (dispatcher.clock.end, table.length(work)) if table else (self.end, taken)
        steps = int(min(_MOST_STEPS_AT_ONCE, (until - start) / length, pool.steady_rounds))
        if steps < 1 or taken > length or self.end > start:
            return
        pool.decode(steps)
        self.end = start + steps * length
        if table:
            dispatcher.clock.advance(table, work, steps)
            self.end = dispatcher.clock.began + taken

    def settle_with_marks(self, now: int) -> Iterator[tuple[Sequence, Mark | None]]:
        """Yield each sequence that got a token from the step, then each that the step removed, with its mark."""
        dispatcher, outputs = self.dispatcher, []
        sampled = []
        for name, batcher in self.batchers.shares.items():
            for sequence in batcher.sampled:
                sequence.batch = self.step.work if self.step.is_joined else self.step.works[name]
                sampled.append(sequence)
        _, finished = self._settle_batchers()
        for sequence in sampled:
            entry = dispatcher.entries[sequence.id]
            entry.cached = sequence.cached
            if sequence.mask > GRAMMAR_BURST_SECONDS and sequence not in finished:
                dispatcher.end(entry, "slow_grammar", late=True)
            else:
                outputs.append((entry, sequence in finished))
        sequences = [entry.request for entry, _ in outputs] + [entry.request for entry, _, _ in self.step.ended]
        return zip(sequences, dispatcher.finish(now, outputs), strict=True)

    def _settle_batchers(self) -> tuple[list[Sequence], list[Sequence]]:
        begun: list[Sequence] = []
        finished: list[Sequence] = []
        for batcher in self.batchers.shares.values():
            if not batcher.is_idle:
                first, last = batcher.settle()
                begun += first
                finished += last
        return begun, finished
