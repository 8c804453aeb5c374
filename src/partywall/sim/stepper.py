"""The steps of a simulated engine: the product's dispatcher, over simulated schedulers.

It never waits and reads no clock. Times are microseconds. With no table it runs freely, as a stock engine does.
"""

from collections.abc import Callable, Iterator

from partywall.controls.shares.core.dispatch import Dispatcher, Step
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
        self.dispatcher.cutoff = -1  # So that a step can start at 0.
        self.end = 0.0
        self.step = Step[Sequence](0, Work(), [], None, 0)

    def next_time(self, now: float) -> int:
        return self.dispatcher.next_time(int(now))

    def begin(self, time: int, now: float) -> Work:
        """The step that is due at `time` starts no sooner than `now`, nor before the step before it has ended."""
        self.step = self.dispatcher.step(time)
        work = self.step.work
        self.end = max(time, now, self.end) + (1000 * self._cost(work) if work.tokens else 0)
        return work

    def settle(self) -> tuple[list[Sequence], list[Sequence]]:
        """Gives those that have their first token, and those that have finished. It does not visit the others."""
        begun, finished = self._settle_batchers()
        self.dispatcher.finish(int(self.end), [(self.dispatcher.entries[sequence.id], True) for sequence in finished])
        return begun, finished

    def settle_with_marks(self, now: int) -> Iterator[tuple[Sequence, Mark | None]]:
        """Gives each sequence that has a token from the step, and then each that the step removed, with its mark."""
        dispatcher, outputs = self.dispatcher, []
        sampled = [sequence for batcher in self.batchers.shares.values() for sequence in batcher.sampled]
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
