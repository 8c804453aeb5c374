"""Find the few switches that a group's leak needs. The result names a leak, but is not evidence of one."""

from collections.abc import Awaitable, Callable

import numpy as np

from partywall.audit.shapes.shape import Shape, in_order
from partywall.audit.trial.observables import Observation
from partywall.leakage.thresholds import fewest_errors

Leaks = Callable[[list[Shape]], Awaitable[bool]]
Round = tuple[Observation, int]
# This maps a number of rounds to the most wrong guesses with which a shape counts as leaking. Chance does that well
# about once in a hundred times for each observable.
_MOST_ERRORS = {10: 0, 16: 1, 22: 3}
ROUNDS = tuple(_MOST_ERRORS)


def tell_apart(rounds: list[Round], observables: set[str]) -> bool | None:
    """Returns whether one of the observables tells the arms apart, or None if more rounds are needed."""
    arms = np.array([arm for _, arm in rounds], dtype=float)
    names = {name for seen, _ in rounds for name in seen if name.partition(" #")[0] in observables}
    columns = (np.array([seen.get(name) for seen, _ in rounds], dtype=float) for name in names)
    errors = min((fewest_errors(column, arms) for column in columns), default=len(rounds))
    if errors <= _MOST_ERRORS[len(rounds)]:
        return True
    return False if errors >= len(rounds) / 4 or len(rounds) == ROUNDS[-1] else None


async def smallest_leaking(shapes: list[Shape], leaks: Leaks) -> Shape:
    while len(shapes) > 1:
        half = shapes[: len(shapes) // 2]
        shapes = half if await leaks(half) else shapes[len(half) :]
    return Shape(await _needed(Shape(), in_order(shapes[0]), leaks))


async def _needed(kept: Shape, switches: list[str], leaks: Leaks, has_grown: bool = False) -> list[str]:
    """This is Junker's QuickXplain. `kept` leaks with all the switches, and if `has_grown` it may leak without them."""
    if has_grown and await leaks([kept]):
        return []
    if len(switches) == 1:
        return switches
    first, second = switches[: len(switches) // 2], switches[len(switches) // 2 :]
    later = await _needed(kept.union(first), second, leaks, has_grown=True)
    return await _needed(kept.union(later), first, leaks, has_grown=bool(later)) + later
