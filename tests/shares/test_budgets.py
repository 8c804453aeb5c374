"""The pure parts of shares: budgets, the division of an engine, the ladders and their price."""

import random
from itertools import product

import pytest

from partywall.isolation.control import Seal, ShareStamp
from partywall.isolation.dispatch import Dispatcher
from partywall.isolation.holding import Holding
from partywall.isolation.prices import DISPATCH_RUNGS, HOLD_RUNGS, ON_TIME_BITS, share_positions, share_slip_bits
from partywall.isolation.shares import DEPTH_TICKS, POOL, Capacity, Share, Table, divide
from partywall.isolation.step_cost import StepCost, work_of
from partywall.sim.batcher import Batchers, Sequence

COST = StepCost(1.1, 5.8, 0.0175, 0.01, 4.15e-5, 8e-7)
TICK, WHOLE, NOON = 14_000, Capacity(28_000, 256, 8192), 14_000 * 10**11
SHARES = {"a": Share(0.05), "b": Share(0.2)}


def dispatcher_with(lending=True):
    dispatcher = Dispatcher(Batchers(WHOLE, 16), "x")
    dispatcher.set_table(Table(TICK, COST, lending, SHARES), 0)
    dispatcher.step(NOON)
    return dispatcher


def add(dispatcher, name, share, prompt, output, not_before=NOON + 1):
    dispatcher.add(name, Sequence(name, prompt, output), ShareStamp(name, share, not_before), dispatcher.time)


def step(dispatcher):
    work, ended = dispatcher.step(dispatcher.next_time(0))
    for batcher in dispatcher.engine.shares.values():
        for sequence in batcher.settle()[1]:
            dispatcher.forget(sequence.id)
    return work, ended


@pytest.mark.parametrize("busy", [(POOL, "a", "b"), ("a", "b"), ("a",)])
@pytest.mark.parametrize(("prompt", "output"), [(20_000, 5), (50, 3000), (3000, 300)])
def test_full_shares_fill_the_ticks_and_never_outrun_them(busy, prompt, output):
    dispatcher, rng, lag, times = dispatcher_with(), random.Random(1), 0.0, []
    for number, share in product(range(150), busy):
        add(dispatcher, f"{share}{number}", share, rng.randint(1, prompt), rng.randint(1, output))
    for _ in range(150):
        times.append(COST.of(step(dispatcher)[0]))
        lag = max(0.0, lag + times[-1] - TICK / 1000)
        assert lag <= DEPTH_TICKS * TICK / 1000 + 3 * 4 * COST.beside_weights(work_of([(1, prompt)]))
    if len(busy) > 1 and prompt > 50:
        assert sum(times) / len(times) > 0.8 * TICK / 1000


@pytest.mark.parametrize(("lending", "part"), [(False, 0.05), (True, 0.05 + 0.75 * 0.05 / 0.25)])
def test_an_idle_pool_is_lent_in_fixed_proportion_and_an_idle_share_never(lending, part):
    dispatcher = dispatcher_with(lending)
    for number in range(1000):
        add(dispatcher, str(number), "a", 1000, 1)
    for _ in range(500):
        step(dispatcher)
    assert dispatcher.spent["a"] / 500 == pytest.approx(part * (14 - 1.1), rel=0.12)


def test_a_token_that_costs_more_than_a_tick_gives_is_made_and_paid_off():
    dispatcher = dispatcher_with(lending=False)
    add(dispatcher, "long", "a", 20_000, 100)
    sequence, steps = dispatcher.entries["long"].request, 0
    while sequence.origin is None:
        step(dispatcher)
    while dispatcher.entries:
        step(dispatcher)
        steps += 1
    assert steps == pytest.approx(99 * COST.beside_weights(work_of([(1, 20_050)])) / (0.05 * 7.1), rel=0.03)


def test_a_small_share_reads_a_long_prompt_without_spending_itself_on_chunks():
    dispatcher = dispatcher_with(lending=False)
    add(dispatcher, "long", "a", 20_000, 1)
    while dispatcher.entries:
        step(dispatcher)
    in_one_piece = COST.of(work_of([(20_000, 0)]))
    assert in_one_piece * 0.99 < dispatcher.spent["a"] < in_one_piece * 1.4


def test_late_requests_hang_ups_and_closed_connections_wait_for_a_rung():
    seen = {"admitted": set(), "hang_up": set(), "abort": set()}
    for kind, delay in product(seen, range(40)):
        dispatcher = dispatcher_with()
        add(dispatcher, "other", "b", 10, 1000)
        if kind != "admitted":
            add(dispatcher, "r", POOL, 10, 1000)
        for _ in range(delay):
            step(dispatcher)
        if kind == "admitted":
            add(dispatcher, "r", POOL, 10, 1000)
        else:
            dispatcher.hang_up("r", NOON + 1) if kind == "hang_up" else dispatcher.abort("r")
        entry, marks = dispatcher.entries["r"], []
        while not marks and (kind != "admitted" or entry.admitted is None):
            marks = [mark for _, mark in step(dispatcher)[1]]
        seen[kind].add((dispatcher.time - NOON) // TICK - 1)
        assert (marks[0].late if marks else entry.late) == (delay > 0 or kind == "abort")
    assert list(seen.values()) == [{0, 1, 3, 7, 15, 31, 63}] * 3


def test_a_hang_up_that_overtakes_its_request_still_ends_it():
    dispatcher = dispatcher_with()
    add(dispatcher, "other", "b", 10, 1000)
    dispatcher.hang_up("r", NOON + 1)
    step(dispatcher)
    add(dispatcher, "r", POOL, 10, 1000)
    ((_, mark),) = step(dispatcher)[1]
    assert (mark.ending, mark.late, mark.admitted) == ("hung_up", True, None)


def test_a_stamp_for_no_share_never_reaches_the_pool():
    dispatcher = dispatcher_with()
    add(dispatcher, "r", "gone", 10, 10)
    work, ((_, mark),) = step(dispatcher)
    assert (work.tokens, mark.ending) == (0, "no_share")


def test_every_outcome_of_a_release_is_priced():
    """A part every 20 ms, of which any can be late by any time."""
    outcomes = set()
    for late_at, lateness, foreseen in product(range(6), [1.17**power / 1000 for power in range(100)], (True, False)):
        holding, times = Holding(0.0, 0.05, tokens=4), []
        for position in range(5):
            holding.mark(position * 0.02)
            times.append(holding.part(position * 0.02 + 0.05 + lateness * (position >= late_at)))
        times.append(holding.end(0.13 + lateness, foreseen))
        assert holding.slipped and times[-1] >= 0.13 + lateness - 1e-9
        outcomes.add((*(time and round(time, 6) for time in times), foreseen))
    assert 300 < len(outcomes) <= 6 * HOLD_RUNGS * 2
    slips = 2 * DISPATCH_RUNGS**2 * share_positions(4) * HOLD_RUNGS * 2
    assert 2**-ON_TIME_BITS + slips * 2 ** -share_slip_bits(4) <= 1


def test_a_reply_with_more_parts_than_its_price_allows_slips():
    holding = Holding(0.0, 1.0, tokens=1)
    assert sum(holding.part(0.0) is not None for _ in range(1000)) < share_positions(1)


def test_an_engine_is_divided_whole_and_too_small_a_part_is_named():
    parts = divide(Table(TICK, COST, True, SHARES), WHOLE)
    assert tuple(map(sum, zip(*parts.values(), strict=True))) == WHOLE
    assert parts["a"] == divide(Table(TICK, COST, True, {"a": SHARES["a"]}), WHOLE)["a"]
    for whole, cause in [((20, 256, 8192), "share of a"), ((999, 2, 8192), "max-num-seqs"), ((999, 9, 40), "batched")]:
        with pytest.raises(ValueError, match=cause):
            divide(Table(TICK, COST, True, SHARES), Capacity(*whole))


def test_a_stamp_needs_the_secret_and_cannot_be_changed():
    seal, stamp = Seal(b"one"), ShareStamp("id", "a", 5)
    text = seal.write_stamp(stamp)
    assert seal.read_stamp(text) == stamp
    forged = [text.replace('"a"', '"b"'), Seal(b"two").write_stamp(stamp), seal.close("control", stamp).decode()]
    assert [seal.read_stamp(each) for each in [*forged, "", None, 5, ["x"], "1 é \ud800"]] == [None] * 8
