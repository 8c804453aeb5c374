"""What each share may put into a step. A share pays for whatever its work adds to the engine's time.

In a pass of its own, that is the whole pass. In a pass that it joins, it is the difference that its rows make. A share
runs when its credit covers the work that it wants to do, and it wants no more than one pass's worth at a time.

Invariants:
- A grant is a function of the table, the clock, the share's own earlier steps, and the pool's work in this step.
- Nothing that a share leaves goes to anyone.
- Over any run of steps, all shares together spend at most the time that those steps share out, and the table's lead.
  Only a request whose least chunk costs more than a whole pass can go beyond that.

Times are microseconds, and prices are milliseconds.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from partywall.controls.shares.core.clock import Income
from partywall.controls.shares.core.phases import Phases
from partywall.controls.shares.core.step_cost import StepCost, Work
from partywall.controls.shares.core.table import Table

_ROUNDING_MS = 1e-3
Want = tuple[int, int, int]
"""A want is the tokens to compute, the tokens before them, and how many requests in a row are alike in both."""


class Grant(NamedTuple):
    tokens: int
    sequences: int
    images: int = 0


NOTHING = Grant(0, 0)


class Wants(NamedTuple):
    """This lists a share's requests in the order in which the share serves them."""

    requests: Iterable[Want]
    least: int = 1
    """A request is sure to make progress only with at least this many tokens."""
    longest_decode: int = 1
    """This counts a reply's next token and its drafts. Anything longer is a chunk of a prompt."""
    has_image: bool = False
    """This is true if a request cannot go on until an image is encoded. A pass encodes one image."""


class Tariff(NamedTuple):
    """A tariff prices one share's work in one step."""

    cost: StepCost
    beside: Work | None = None
    """This is the public work in the pass that the share joins, or None if the share has a pass of its own."""
    part: float = 1.0
    """This is the share's part of what all shares may add to that pass."""

    @classmethod
    def of(cls, table: Table, name: str, pool: Work) -> "Tariff":
        return cls(table.cost, table.unpaid(pool), table.parts[name]) if table.joined else cls(table.cost)

    def price(self, work: Work) -> float:
        cost, beside = self.cost, self.beside
        if not work.tokens:
            return 0.0
        if beside is None:
            return cost.of(work)
        # Where the cost bends upwards, a share's tokens are priced as if every other share added its part too.
        taken = cost.of_tokens(beside.tokens)
        alone = cost.of_tokens(beside.tokens + work.tokens) - taken
        with_all = self.part * (cost.of_tokens(beside.tokens + work.tokens / self.part) - taken)
        added = max(alone, with_all) + cost.beside_weights(work)
        if work.chunks and not beside.chunks:
            return max(added + cost.chunk, cost.chunk_floor - cost.of(beside))
        return added


class Credit:
    """A share may spend the time that it will earn within the lead, and loses what it has not spent by then."""

    def __init__(self, name: str, phases: Phases) -> None:
        self.name, self.phases = name, phases
        self._balance, self._earned = math.inf, 0

    def grant(self, income: Income, tariff: Tariff, wants: Wants, most: Grant) -> Grant:
        balance, longest = self._at(income) + _ROUNDING_MS, self.phases.longest_pass
        if balance < min(longest, tariff.price(Work(1, 1))):
            return NOTHING
        work, decodes = _plan(tariff, wants, most, max(balance, longest), wants.has_image)
        if balance < longest and tariff.price(work) > balance:
            spare = min(balance, self.phases.spare_ms(self.name, income.earned - self._earned))
            # Where its phases pay for whole passes, what it earns between them may buy a short chunk too.
            work = _plan(tariff, wants, most, spare)[0] if self.phases.are_in_use else decodes
            work = work if tariff.price(work) <= spare else Work()
        return Grant(work.tokens, work.sequences, work.images)

    def spend(self, income: Income, price: float) -> None:
        self._balance, self._earned = self._at(income) - price, income.earned

    def _at(self, income: Income) -> float:
        owned, name, lead = self.phases.owned_ms, self.name, self.phases.lead
        in_sight = owned(name, income.earned + lead)
        saved = self._balance + in_sight - owned(name, self._earned + lead)
        return min(saved, in_sight - owned(name, income.earned - income.span))


def _plan(tariff: Tariff, wants: Wants, most: Grant, limit: float, images: int = 0) -> tuple[Work, Work]:
    """Returns the most work that costs at most `limit`, and the part of it that precedes any chunk of a prompt."""
    work, decodes = Work(images=images), Work()
    for want in wants.requests:
        if work.sequences == most.sequences or work.tokens == most.tokens:
            break
        work, is_whole = _serve(tariff, work, want, wants, most, limit)
        decodes = decodes if work.chunks else work._replace(images=0)
        if not is_whole:
            break  # The scheduler would give this request whatever was meant for the next.
    return work, decodes


def _serve(tariff: Tariff, work: Work, want: Want, wants: Wants, most: Grant, limit: float) -> tuple[Work, bool]:
    """Add as much of `want` as fits, and say whether that was all of it. The first request always gets something."""
    (wanted, before, alike), room, is_first = want, most.tokens - work.tokens, not work.sequences

    def adding(tokens: int, count: int = 1) -> Work:
        return work.plus(tokens, before, count, is_chunk=tokens > wants.longest_decode)

    if wanted <= wants.longest_decode:
        seats = min(alike, most.sequences - work.sequences, room // wanted)
        count = max(is_first, _largest(seats, lambda count: tariff.price(adding(wanted, count)), limit))
        return adding(wanted, count), count == alike
    tokens = _largest(min(wanted, room), lambda tokens: tariff.price(adding(tokens)), limit)
    if tokens < (least := min(wanted, wants.least)):
        if not is_first:
            return work, False
        tokens = min(least, room)
    return adding(tokens), tokens == wanted


def _largest(most: int, price: Callable[[int], float], limit: float) -> int:
    return most if price(most) <= limit else bisect_right(range(1, most), limit, key=price)
