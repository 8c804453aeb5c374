"""The pure parts of shares: budgets, the division of an engine, the ladders and their price."""

import json
import random
from itertools import product

import pytest

from partywall.controls.shares.core.clock import DEPTH_TICKS
from partywall.controls.shares.core.messages import Order, Stamp
from partywall.controls.shares.core.step_cost import work_of
from partywall.controls.shares.core.table import FEWEST_TOKENS, POOL, Capacity, Share, Table, divide
from partywall.controls.shares.own_requests import Marks
from partywall.controls.shares.seal import Seal
from partywall.wire.sse import WireError
from tests.support.dispatching import COST, SHARES, TICK, WHOLE, add, dispatcher_with, step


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


def test_an_engine_is_divided_whole_and_too_small_a_part_is_named():
    parts = divide(Table(TICK, COST, True, SHARES), WHOLE)
    assert tuple(map(sum, zip(*parts.values(), strict=True))) == WHOLE
    assert parts["a"] == divide(Table(TICK, COST, True, {"a": SHARES["a"]}), WHOLE)["a"]
    for whole, cause in [((20, 256, 8192), "share of a"), ((999, 2, 8192), "max-num-seqs"), ((999, 9, 40), "batched")]:
        with pytest.raises(ValueError, match=cause):
            divide(Table(TICK, COST, True, SHARES), Capacity(*whole))


def test_the_smallest_share_can_still_move():
    part = divide(Table(TICK, COST, True, SHARES), Capacity(999, 9, 100))["a"]
    assert (part.sequences, part.tokens) == (1, FEWEST_TOKENS)


@pytest.mark.parametrize("fields", [None, [1], {}, {"time": "1"}, {"time": True}, {"time": 1, "other": 2}], ids=str)
def test_a_mark_that_no_scheduler_writes_is_refused(fields):
    with pytest.raises(WireError, match="mark is malformed"):
        Marks(Seal(b"one"), POOL, 0).read_own_event(b'{"partywall":%b}' % json.dumps(fields).encode())


def test_a_stamp_needs_the_secret_and_cannot_be_changed():
    seal, stamp = Seal(b"one"), Stamp("id", "a", 5)
    text = seal.close(stamp).decode()
    assert seal.read_stamp(text) == stamp
    forged = [text.replace('"a"', '"b"'), Seal(b"two").close(stamp).decode(), seal.close(Order()).decode()]
    assert [seal.read_stamp(each) for each in [*forged, "", None, 5, ["x"], "1 é \ud800"]] == [None] * 8


def test_memory_is_divided_apart_from_time():
    parts = divide(Table(0, COST, True, {"agent": Share(0.05, memory=0.25)}), WHOLE)
    assert parts["agent"] == Capacity(7000, 12, 409) and parts[POOL].blocks == 21_000
