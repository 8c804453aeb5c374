"""What each share may put into a step.

Invariants:
- The pool's grant is a function of the table, the clock and the pool's own earlier steps.
- A sensitive share's is a function of those, of its own earlier steps, and of the pool's work in this step.
- Nothing that a sensitive share leaves goes to anyone.
- Over any run of steps, all shares spend at most their length, half an empty step, and one smallest chunk each.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from partywall.controls.shares.core.clock import DEPTH_TICKS, Income
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table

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
    free: float = 0.0
    """It pays only for tokens."""

    def part(self, fraction: float) -> "Loan":
        return Loan(self.total * fraction, self.beside_weights * fraction, self.tokens * fraction, self.free * fraction)


NO_LOAN = Loan()


class Credit:
    """One share's time. With any credit it gets a token or a small chunk, and then pays off the debt."""

    def __init__(self) -> None:
        self._earned = 0
        self._total = self._beside = math.inf

    def set_terms(self, table: Table, name: str, capacity: Capacity) -> None:
        self._cost, self._capacity = table.cost, capacity
        self._total_rate, self._beside_rate = (rate / 1000 for rate in table.rates(name))

    def grant(self, income: Income, wants: Iterable[Want], loan: Loan, least: int = 1) -> Grant:
        """`wants` are in the order in which the share serves its requests."""
        cost, token = self._cost, income.token_ms
        total, beside = self._at(income)
        total, beside = total + loan.total + loan.free, beside + loan.beside_weights
        room = most = self._capacity.tokens + int(loan.tokens)
        sequences = 0
        for wanted, before, alike in wants:
            if total <= 0 or beside <= 0 or room <= 0 or sequences == self._capacity.sequences:
                break
            fixed = cost.sequence + cost.context * before
            tokens = min(wanted, room)
            if tokens > least:
                # A small share would otherwise pay a chunk's fixed cost for every token of a prompt.
                worthwhile = math.ceil(_CHUNK_TO_FIXED_COST * fixed / (token + cost.attention * before))
                affordable = self._affordable(token, tokens, before, total - fixed, beside - fixed)
                tokens = max(least, min(tokens, worthwhile), affordable)
            reading = fixed + cost.attention * tokens * (before + tokens // 2)
            each, served = reading + token * tokens, alike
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

    def spend(self, income: Income, work: Work, loan: Loan) -> None:
        """The loan goes first, and what is left of it is lost."""
        total, beside = self._at(income)
        reading = self._cost.beside_weights(work)
        self._total = total - max(0.0, reading + max(0.0, income.token_ms * work.tokens - loan.free) - loan.total)
        self._beside = beside - max(0.0, reading - loan.beside_weights)
        self._earned = income.earned

    def unused(self, income: Income, work: Work) -> Loan:
        """With a fixed tick, after `spend`: what this share could not keep for its next step."""
        (total, beside), kept = self._at(income), income.most * (1 - 1 / DEPTH_TICKS)
        return Loan(
            max(0.0, total - kept * self._total_rate),
            max(0.0, beside - kept * self._beside_rate),
            self._capacity.tokens - work.tokens,
        )

    def _at(self, income: Income) -> tuple[float, float]:
        since = income.earned - self._earned
        return (
            min(self._total + since * self._total_rate, income.most * self._total_rate),
            min(self._beside + since * self._beside_rate, income.most * self._beside_rate),
        )

    def _affordable(self, token: float, most: int, before: int, total: float, beside: float) -> int:
        # Attention grows with the chunk, so it is priced at the longest that the rest of the cost allows.
        tokens = min(most, total / token)
        if attention := self._cost.attention * (before + max(1.0, tokens) / 2):
            tokens = min(tokens, total / (token + attention), beside / attention)
        return int(tokens)
