"""Divide the shared time among the shares, so that the engine runs no further behind however many there are.

A share needs a whole pass's worth of credit at once. If every share could hold that much, the engine could fall
behind by one pass for each. So a share may spend only what it earns within the table's *lead*. While the lead holds a
pass for every share, each earns its part of every moment. Otherwise the shares earn one after another, a pass's worth
at a time, in a cycle that the table fixes. A share's places in that cycle are its *phases*.

Invariant: the shares' earnings add up to the time that was shared out, and none follows what any share does.

Times are microseconds of shared time.
"""

from bisect import bisect_right

from partywall.controls.shares.core import constants
from partywall.controls.shares.core.table import Table


class Phases:
    def __init__(self, table: Table) -> None:
        self.parts, self.lead, self.longest_pass = table.parts, table.lead, table.longest_pass
        self._steady, least = table.steady_part, min(self.parts.values(), default=1.0)
        self.are_in_use = self._steady < 1
        self._cycle = 1000 * self.longest_pass / least / ((1 - self._steady) or 1)
        counts = {name: int(part / least + 1e-9) for name, part in self.parts.items()}
        self._lengths = {name: self._cycle * self.parts[name] / count for name, count in counts.items()}
        # A large share has many phases, which are spread evenly among those of the others.
        places = [
            ((phase + number / len(counts)) / counts[name], name)
            for number, name in enumerate(sorted(counts))
            for phase in range(counts[name])
        ]
        self._starts: dict[str, list[float]] = {name: [] for name in counts}
        start = 0.0
        for _, name in sorted(places):
            self._starts[name].append(start)
            start += self._lengths[name]

    def owned_ms(self, name: str, time: int) -> float:
        """Returns how much of the shared time up to `time` is this share's."""
        starts, length = self._starts[name], self._lengths[name]
        cycles, within = divmod(time, self._cycle)
        begun = bisect_right(starts, within)
        to_come = max(0.0, starts[begun - 1] + length - within) if begun else 0.0
        in_phases = (cycles * len(starts) + begun) * length - to_come
        return (self._steady * self.parts[name] * time + (1 - self._steady) * in_phases) / 1000

    def spare_ms(self, name: str, span: int) -> float:
        """Returns what the share may spend of `span` while it saves for a whole pass, so that its replies go on."""
        return min(self._steady, constants.MOST_SPARE) * self.parts[name] * span / 1000
