"""B bits admit at most 2^B transcripts."""

import random
from itertools import product

import pytest

from partywall.controls.core.prices import ENDINGS, ON_TIME_BITS
from partywall.controls.shares.core import prices
from partywall.controls.shares.core.holding import Barrier, slip_deadline
from partywall.controls.shares.core.messages import Mark
from partywall.controls.shares.core.table import POOL, Table
from tests.support.dispatching import COST, SHARES, add, dispatcher_with

STEPS, HOLD = 4, 10_000
GRACE = Table(0, COST, SHARES).grace


def transcript(lags, delays, waits_for_all=True):
    """Two replies take `STEPS` steps. Each step finishes `lags` late, and each part takes `delays` to the gateway.

    Gives when each part left, and how many decisions were charged.
    """
    dispatcher, arrivals, clock = dispatcher_with(tick=0), [], 0
    for slot in range(2):
        add(dispatcher, str(slot), POOL, 10, 100)
        entry = dispatcher.entries[str(slot)]
        entry.stamp = entry.stamp._replace(gateway="g", slot=slot)
    for number in range(STEPS):
        clock = max(clock, dispatcher.step(dispatcher.next_time(0)).end + lags[number])
        dispatcher.engine.queue(POOL).settle()
        marks = dispatcher.finish(clock, [(entry, False) for entry in dispatcher.entries.values()])
        for slot, mark in enumerate(marks):
            before = arrivals[-2][0] if number else 0
            due = mark.due if waits_for_all else 0
            arrivals.append(
                (
                    max(before, clock + delays[number][slot]),
                    slot,
                    Mark(mark.time, due=due, previous=mark.previous * waits_for_all),
                )
            )

    barrier, seen, now = Barrier(), [], 0
    barrier.hold, barrier.pauses_allowed, barrier.period = HOLD, 100, 10**11
    for slot in range(2):
        barrier.join(slot, 0)
    for time, slot, mark in [*sorted(arrivals, key=lambda each: each[0]), (float("inf"), None, None)]:
        while (due := barrier.next_time(now)) is not None and due < time:
            now = max(now, due)
            seen += [(due, part) for step in barrier.release(due, now)[0] for part in sorted(step.parts)]
        if mark and not barrier.arrive(slot, mark, slot, now := time):
            seen.append((time, slot))
    return tuple(seen), dispatcher.clock.stalls + barrier.pauses


def outcomes(**options):
    rng, seen = random.Random(0), {}
    for lags in product([0, GRACE + 1, 3 * GRACE, 9 * GRACE], repeat=STEPS):
        for _ in range(40):
            delays = [[rng.choice([0, 0, 0, rng.randrange(200_000)]) for _ in range(2)] for _ in range(STEPS)]
            times, decisions = transcript(lags, delays, **options)
            seen[times] = min(decisions, seen.get(times, decisions))
    return seen


def weight(seen):
    """With the prices of a period that has only these steps."""
    price = prices.decision_bits(1, STEPS)
    return sum(2 ** (-decisions * price) for decisions in seen.values()), price


def test_every_transcript_of_a_small_case_is_one_of_so_many_decisions():
    seen = outcomes()
    total, price = weight(seen)
    assert len(seen) > 1000 and list(seen.values()).count(0) == 1 and total <= 2**prices.QUIET_PERIOD_BITS
    for most in range(4):
        # Each decision is at one step, of one of two kinds, and has a rung.
        fitting = sum(decisions <= most for decisions in seen.values())
        assert fitting <= (1 + 2 * STEPS * 8) ** most <= 2 ** (most * price)


def test_the_leaky_twin_lets_each_part_leave_without_the_others():
    assert list(outcomes(waits_for_all=False).values()).count(0) > 1


@pytest.mark.parametrize("has_grammar", [False, True])
def test_the_outcomes_of_one_request_weigh_at_most_one(has_grammar):
    tokens, endings = 100, len(ENDINGS)
    slips = prices.engine_outcomes(tokens, has_grammar) * (
        prices.share_positions(tokens) * prices.HOLD_RUNGS * endings + 1
    )
    weights = [
        2**-ON_TIME_BITS,
        prices.DISPATCH_RUNGS * 2**-prices.LATE_REQUEST_BITS,
        prices.HOLD_RUNGS * endings * 2**-prices.TURNED_AWAY_BITS,
        slips * 2 ** -prices.share_slip_bits(tokens, has_grammar),
    ]
    assert sum(weights) <= 1 + 1e-9
    assert 2 ** prices.running_bits(tokens, has_grammar) >= prices.engine_outcomes(tokens, has_grammar) - 1e-6


@pytest.mark.parametrize("steps", [1, 40, 10**7])
def test_the_decisions_of_a_period_weigh_at_most_one(steps):
    chances = steps * len(prices.DECISION_KINDS)
    something = prices.DECISION_OUTCOMES * 2 ** -prices.decision_bits(1, steps)
    assert 2**-prices.QUIET_PERIOD_BITS * (1 + something) ** chances <= 1


def test_a_reply_that_slips_ends_at_one_of_a_few_times():
    ends = {round(slip_deadline(5.0, 5.0 + 1.05**power / 1000), 6) for power in range(400)}
    assert 30 < len(ends) <= prices.HOLD_RUNGS
    assert all(slip_deadline(5.0, now) >= now - 1e-9 for now in (4.0, 5.01, 6.0, 900.0))
