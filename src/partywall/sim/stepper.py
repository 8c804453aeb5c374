"""The steps of a simulated engine: the product's dispatcher, over simulated schedulers.

It never waits and reads no clock. Times are microseconds. With no table it runs freely, as a stock engine does.
"""

from collections.abc import Callable, Iterator

from partywall.controls.shares.core.dispatch import Dispatcher, Entry
from partywall.controls.shares.core.messages import Mark
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import GRAMMAR_BURST_SECONDS, Capacity
from partywall.sim.batcher import Batchers, Sequence


class Stepper:
    """A step is `next_time`, then `begin`, then one of `settle` and `settle_with_marks`."""

    def __init__(self, cost: Callable[[Work], float], whole: Capacity, block: int, name: str = "simulated") -> None:
        """`cost` gives a step's milliseconds."""
        self._cost, self.batchers = cost, Batchers(whole, block)
        self.dispatcher = Dispatcher[Sequence](self.batchers, name)
        self.dispatcher.time = -1  # So that a step can start at 0.
        self.end = 0.0
        self.removed: list[tuple[Entry[Sequence], Mark]] = []
        """The requests that the latest step took out unfinished."""

    def next_time(self, now: float) -> int:
        return self.dispatcher.next_time(int(now))

    def begin(self, time: int, now: float) -> Work:
        """The step that is due at `time` starts no sooner than `now`, nor before the step before it has ended."""
        work, self.removed = self.dispatcher.step(time)
        self.end = max(time, now, self.end) + (1000 * self._cost(work) if work.tokens else 0)
        return work

    def sampled(self) -> list[Sequence]:
        return [sequence for batcher in self.batchers.shares.values() for sequence in batcher.sampled]

    def settle(self) -> tuple[list[Sequence], list[Sequence]]:
        """Gives those that have their first token, and those that have finished. It does not visit the others."""
        begun: list[Sequence] = []
        finished: list[Sequence] = []
        for batcher in self.batchers.shares.values():
            if not batcher.is_idle:
                first, last = batcher.settle()
                begun += first
                finished += last
        for sequence in finished:
            self.dispatcher.forget(sequence.id)
        return begun, finished

    def settle_with_marks(self) -> Iterator[tuple[Sequence, Mark]]:
        """Gives a mark for each token of the step, and for each request that the step removed."""
        dispatcher = self.dispatcher
        sampled = [dispatcher.entries[sequence.id] for sequence in self.sampled()]
        _, finished = self.settle()
        for entry in sampled:
            if entry.request.mask > GRAMMAR_BURST_SECONDS and entry.request not in finished:
                dispatcher.end(entry, "slow_grammar", late=True)
            else:
                yield entry.request, dispatcher.mark(entry, dispatcher.time, entry.request.cached)
        yield from ((entry.request, mark) for entry, mark in self.removed)
