"""The pure parts of shares: budgets, the division of an engine, the back-offs and their price."""

import json

import pytest

from partywall.controls.shares.core.constants import FEWEST_TOKENS
from partywall.controls.shares.core.messages import Order, Stamp
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.controls.shares.core.table import POOL, Capacity, Share, Table, divide
from partywall.controls.shares.own_requests import Marks
from partywall.controls.shares.seal import Seal
from partywall.wire.sse import WireError
from tests.support.dispatching import COST, SHARES, TICK, WHOLE, add, dispatcher_with, step

JOINED = Table(TICK, COST, SHARES, joined=True)


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "together"])
@pytest.mark.parametrize(("tick", "part"), [(2 * TICK, 0.05), (0, 0.05 / 0.25)], ids=["fixed", "following"])
def test_an_idle_pools_time_is_divided_in_proportion_unless_the_tick_is_fixed_and_an_idle_shares_never(
    tick, part, joined
):
    table = Table(tick, COST, SHARES, joined=joined)
    dispatcher = dispatcher_with(table=table)
    for number in range(1000):
        add(dispatcher, str(number), "a", 1000, 1)
    for _ in range(1000):
        step(dispatcher)
    assert dispatcher.spent["a"] == pytest.approx(part * table.span(Work()), rel=0.12)


def test_a_token_that_costs_more_than_a_step_gives_is_saved_for():
    dispatcher = dispatcher_with()
    add(dispatcher, "long", "a", 20_000, 100)
    sequence, steps = dispatcher.entries["long"].request, 0
    while sequence.origin is None:
        step(dispatcher)
    while dispatcher.entries:
        step(dispatcher)
        steps += 1
    assert 1 < steps * 0.05 * 7.1 / (99 * COST.beside_weights(work_of([(1, 20_050)]))) < 1.25


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "together"])
def test_a_small_share_reads_a_long_prompt_without_spending_itself_on_chunks(joined):
    dispatcher = dispatcher_with(table=Table(0, COST, SHARES, joined=joined))
    add(dispatcher, "long", "a", 20_000, 1)
    while dispatcher.entries:
        step(dispatcher)
    assert 0.9 < dispatcher.spent["a"] / COST.of(work_of([(20_000, 0)])) < 1.4


def test_an_engine_is_divided_whole_and_too_small_a_part_is_named():
    parts = divide(JOINED, WHOLE)
    assert tuple(map(sum, zip(*parts.values(), strict=True))) == WHOLE
    assert parts["a"] == divide(JOINED._replace(shares={"a": SHARES["a"]}), WHOLE)["a"]
    for whole, cause in [((20, 256, 8192), "share of a"), ((999, 2, 8192), "max-num-seqs"), ((999, 9, 40), "batched")]:
        with pytest.raises(ValueError, match=cause):
            divide(JOINED, Capacity(*whole))


def test_the_smallest_share_can_still_move():
    part = divide(JOINED, Capacity(999, 9, 100))["a"]
    assert (part.sequences, part.tokens) == (1, FEWEST_TOKENS)


@pytest.mark.parametrize("fields", [None, [1], {}, {"time": "1"}, {"time": True}, {"time": 1, "other": 2}], ids=str)
def test_a_mark_that_no_scheduler_writes_is_refused(fields):
    with pytest.raises(WireError, match="mark is malformed"):
        Marks(Seal(b"one"), POOL, 0).read_own_event(b'{"partywall":%b}' % json.dumps(fields).encode())


def test_a_stamp_needs_the_secret_and_cannot_be_changed():
    seal, stamp = Seal(b"one"), Stamp("id", "a", 5)
    text = seal.write_stamp(stamp)
    assert seal.read_stamp(text) == stamp
    forged = [text[:-1] + "01"[text[-1] == "0"], Seal(b"two").write_stamp(stamp), seal.close(Order()).decode()]
    assert [seal.read_stamp(each) for each in [*forged, "", None, 5, ["x"], "1 é \ud800"]] == [None] * 8


def test_memory_is_divided_apart_from_time():
    parts = divide(Table(0, COST, {"agent": Share(0.05, memory=0.25)}, joined=True), WHOLE)
    assert parts["agent"] == Capacity(7000, 12, 409) and parts[POOL].blocks == 21_000
