"""What each share may put into a step.

Invariants:
- The pool's grant is a function of the table, the time and the pool's own earlier steps.
- A sensitive share's is a function of those, of its own earlier steps, and of what the pool left in this step.
- Nothing that a sensitive share leaves goes to anyone.
- Over any n steps, all shares together spend at most n + `DEPTH_TICKS` ticks, and one smallest chunk each.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table

DEPTH_TICKS = 1.5
"""How much credit an idle share builds up."""
_CHUNK_TO_FIXED_COST = 3
Want = tuple[int, int, int]
"""Tokens to compute, tokens before them, and how many requests in a row are alike in both."""


class Grant(NamedTuple):
    tokens: int
    sequences: int


class Loan(NamedTuple):
    """Good for one step."""

    total: float = 0.0
    beside_weights: float = 0.0
    tokens: float = 0.0

    def part(self, fraction: float) -> "Loan":
        return Loan(self.total * fraction, self.beside_weights * fraction, self.tokens * fraction)


NO_LOAN = Loan()


class Credit:
    """One share's time. With any credit it gets a token or a small chunk, and then pays off the debt."""

    def __init__(self) -> None:
        self._time = 0
        self._total = self._beside = 0.0

    def set_terms(self, table: Table, name: str, capacity: Capacity) -> None:
        self._tick, self._cost, self._capacity = table.tick, table.cost, capacity
        self._total_rate, self._beside_rate = table.rates(name)

    def grant(self, time: int, wants: Iterable[Want], loan: Loan, least: int = 1) -> Grant:
        """`wants` are in the order in which the share serves its requests."""
        cost = self._cost
        total, beside = self._at(time)
        total, beside = total + loan.total, beside + loan.beside_weights
        room = most = self._capacity.tokens + int(loan.tokens)
        sequences = 0
        for wanted, before, alike in wants:
            if total <= 0 or beside <= 0 or room <= 0 or sequences == self._capacity.sequences:
                break
            fixed = cost.sequence + cost.context * before
            tokens = min(wanted, room)
            if tokens > least:
                # A small share would otherwise pay a chunk's fixed cost for every token of a prompt.
                worthwhile = math.ceil(_CHUNK_TO_FIXED_COST * fixed / (cost.token + cost.attention * before))
                affordable = self._affordable(tokens, before, total - fixed, beside - fixed)
                tokens = max(least, min(tokens, worthwhile), affordable)
            reading = fixed + cost.attention * tokens * (before + tokens // 2)
            each, served = reading + cost.token * tokens, alike
            if alike > 1:
                paid_for = math.ceil(min(total / each, beside / reading if reading else alike))
                served = min(alike, paid_for, room // tokens, self._capacity.sequences - sequences)
            total -= served * each
            beside -= served * reading
            room -= served * tokens
            sequences += served
            if tokens < wanted or served < alike:
                break  # The scheduler would give this request whatever was meant for the next.
        return Grant(most - room, sequences)

    def spend(self, time: int, work: Work, loan: Loan) -> None:
        """The loan goes first, and what is left of it is lost."""
        total, beside = self._at(time)
        reading = self._cost.beside_weights(work)
        self._total = total - max(0.0, reading + self._cost.token * work.tokens - loan.total)
        self._beside = beside - max(0.0, reading - loan.beside_weights)
        self._time = time

    def unused(self, time: int, work: Work) -> Loan:
        """After `spend`: what this share could not keep for its next step."""
        total, beside = self._at(time)
        return Loan(
            max(0.0, total - (DEPTH_TICKS - 1) * self._total_rate),
            max(0.0, beside - (DEPTH_TICKS - 1) * self._beside_rate),
            self._capacity.tokens - work.tokens,
        )

    def _at(self, time: int) -> tuple[float, float]:
        ticks = (time - self._time) / self._tick
        return (
            min(self._total + ticks * self._total_rate, DEPTH_TICKS * self._total_rate),
            min(self._beside + ticks * self._beside_rate, DEPTH_TICKS * self._beside_rate),
        )

    def _affordable(self, most: int, before: int, total: float, beside: float) -> int:
        cost = self._cost
        # Attention grows with the chunk, so it is priced at the longest that the rest of the cost allows.
        tokens = min(most, total / cost.token)
        if attention := cost.attention * (before + max(1.0, tokens) / 2):
            tokens = min(tokens, total / (cost.token + attention), beside / attention)
        return int(tokens)
