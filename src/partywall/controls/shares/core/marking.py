"""A request in the scheduler, and the marks on its outputs.

Invariant: a mark's `due` names exactly the requests of its gateway that are sent a mark for that step. The gateway
lets no part of a step leave before it has them all.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from partywall.controls.shares.core import constants
from partywall.controls.shares.core.messages import Mark, Removal, Stamp
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL, Table

R = TypeVar("R")
_GATEWAYS_KEPT = 1024


@dataclass(eq=False)
class Entry(Generic[R]):
    id: str
    request: R
    stamp: Stamp | None
    share: str
    not_before: int
    arrived: int
    """This is the latest cutoff at the time when the request came."""
    sender: str | None = None
    """This stands for the tenant whose limit on grammars applies, or is None if the request has no grammar."""
    admitted: int | None = None
    attempt: int = 0
    late: bool = False
    has_mark: bool = False
    cached: int | None = None
    is_closed: bool = False
    """Once the request's connection is closed, no more of its reply will reach the gateway."""
    is_withheld: bool = False
    """A withheld output is sent together with a later one."""
    chunks: float = 0.0
    """This is the fraction of its next chunk that the stream has earned."""

    def is_marked(self, is_last: bool) -> bool:
        return is_last or bool(self.stamp and self.stamp.streamed and not self.is_withheld)


def withhold(outputs: list[tuple[Entry[R], bool]], table: Table | None, length: int, works: dict[str, Work]) -> None:
    """A share's streams get its part of the API server's time, and beyond that their chunks hold several tokens.

    vLLM itself merges tokens when its API server is behind, which shows everyone's load. This shows a share its own.
    """
    streams = [(entry, is_last) for entry, is_last in outputs if entry.stamp and entry.stamp.streamed]
    each = {}
    if table and table.chunk_spacing:
        # The chunks of a long step still come all at once, and must pass within the hold.
        length = min(length, constants.GRACES_OF_CHUNKS * table.grace)
        for share, count in Counter(entry.share for entry, _ in streams).items():
            if share == POOL or share in table.shares:
                time = table.fraction(share) * length
                if share != POOL and not table.joined:
                    # The share has saved for this pass over several steps, in which it sent nothing.
                    time = max(time, 1000 * min(table.cost.of(works.get(share, Work())), table.longest_pass))
                each[share] = time / table.chunk_spacing / count if count > 1 else 1.0
    for entry, is_last in streams:
        # Each stream starts at a point that its stamp sets, so that the streams take turns.
        start = entry.not_before % constants.CHUNK_TURNS / constants.CHUNK_TURNS
        entry.chunks += min(1.0, each.get(entry.share, 1.0)) if entry.has_mark else start
        entry.is_withheld = entry.has_mark and entry.chunks < 1 and not is_last
        entry.chunks %= 1


class Marker:
    def __init__(self) -> None:
        self._previous: dict[str, tuple[int, int]] = {}

    def marks(
        self,
        step: Mark,
        name: str,
        cutoff: int,
        outputs: list[tuple[Entry[R], bool]],
        ended: list[tuple[Entry[R], Removal, int | None]],
    ) -> list[Mark | None]:
        """Returns a mark or None for each output, then for each ended request. A plain reply gets only a last mark."""
        parts = [*outputs, *((entry, True) for entry, _, _ in ended)]
        due: dict[str, int] = {}
        for entry, is_last in parts:
            if (stamp := entry.stamp) and entry.is_marked(is_last) and not entry.is_closed:
                due[stamp.gateway] = due.get(stamp.gateway, 0) | 1 << stamp.slot
        common = {gateway: self._next(gateway, step, slots) for gateway, slots in due.items()}

        marks: list[Mark | None] = []
        for entry, is_last in parts:
            stamp, mark = entry.stamp, None
            if stamp and entry.is_marked(is_last):
                mark = common.get(stamp.gateway, step)
                if is_last or not entry.has_mark:
                    mark = replace(
                        mark,
                        scheduler=name,
                        share=stamp.share,
                        arrived=entry.arrived if not stamp.not_before else None,
                        admitted=entry.admitted,
                        cached=entry.cached,
                        attempt=entry.attempt,
                        late=entry.late,
                        cutoff=cutoff if is_last else None,
                    )
                entry.has_mark = True
            marks.append(mark)
        for position, (_, ending, limit) in enumerate(ended, len(outputs)):
            marks[position] = (mark := marks[position]) and replace(mark, ending=ending, limit=limit)
        return marks

    def _next(self, gateway: str, step: Mark, due: int) -> Mark:
        if not gateway:
            return step
        previous, previous_due = self._previous.pop(gateway, (0, 0))
        # Steps that run with no table can finish within one microsecond.
        time = max(step.time, previous + 1)
        self._previous[gateway] = time, due
        if len(self._previous) > _GATEWAYS_KEPT:
            del self._previous[next(iter(self._previous))]
        return Mark(time, step.stalls, step.misses, due, previous, previous_due)
