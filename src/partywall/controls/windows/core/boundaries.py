"""Decide which turns open.

Invariants:
- Each boundary is one public yes/no decision. If the engine is not known to be idle at the end of a turn,
  the whole next turn is cancelled, so nobody sees by how much it ran over. That is an overrun.
- A turn opens only while the price of an overrun is reserved.
- An overrun that cannot be paid for lasts until it can be, so its length shows nothing.
"""

import math


class Boundaries:
    """At each boundary call `close`, then `fund` if the price is not reserved, then `open`."""

    def __init__(self) -> None:
        self.open_turn: int | None = None
        self.funded = False
        self.overran = False
        self.unpaid = False

    def close(self, engine_is_busy: bool) -> None:
        self.open_turn = None
        self.overran = engine_is_busy or self.unpaid
        if self.overran:
            self.unpaid = not self.funded
            self.funded = False

    def fund(self, in_hand: bool) -> None:
        self.funded = in_hand

    def open(self, turn: int, overran_elsewhere: bool) -> None:
        """`overran_elsewhere` is true if another replica declared an overrun, or if that cannot be ruled out."""
        if self.funded and not self.overran and not overran_elsewhere:
            self.open_turn = turn


PUNCTUAL_TURNS_BITS = 2.0
"""This covers every turn of a period that ends on time, since n turns of weight 1 - 1/n cost at most this."""


def overrun_bits(turns: tuple[tuple[str, float], ...], period: float) -> float:
    cycles = math.ceil(period / sum(length for _, length in turns)) + 1
    return math.log2(cycles * len(turns))


def bits_for_overruns(budget: float) -> float:
    """Returns what is left of a backend's budget once its punctual turns are paid for."""
    return budget - PUNCTUAL_TURNS_BITS
