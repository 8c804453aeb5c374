"""One tenant's costly requests make only that tenant wait."""

import asyncio

import pytest

from partywall.controls.shares.core import constants
from partywall.controls.shares.core.messages import Stamp
from partywall.controls.shares.core.table import POOL
from partywall.sim.batcher import Sequence
from tests.support.dispatching import NOON, dispatcher_with, step
from tests.support.shares import FOLLOWING, engine, shares_policy
from tests.support.world import chat, world


def with_grammars(senders):
    dispatcher = dispatcher_with(tick=0)
    for number, sender in enumerate(senders):
        name, stamp = str(number), Stamp(f"{number:03}", POOL, NOON + 1, sender=sender or "")
        dispatcher.add(name, Sequence(name, 10, 60), stamp, dispatcher.cutoff, has_grammar=bool(sender))
    return dispatcher


def test_a_burst_of_grammars_joins_one_in_each_step_and_holds_up_nobody_else():
    dispatcher, running = with_grammars(["burst"] * 100 + ["another", None]), []
    entries = list(dispatcher.entries.values())
    while dispatcher.entries:
        step(dispatcher)
        running.append(sum(each.sender == "burst" and bool(each.admitted) for each in dispatcher.entries.values()))
    joined = [entry.admitted for entry in entries]
    assert joined[:100] == sorted(set(joined[:100])) and joined[100:] == [joined[0]] * 2
    assert max(running) == constants.GRAMMARS_AT_ONCE and not dispatcher.misses


def test_a_request_that_hangs_up_in_the_line_of_grammars_makes_room():
    dispatcher = with_grammars(["burst"] * 10)
    dispatcher.hang_up("005", NOON + 1)
    entries = list(dispatcher.entries.values())
    for _ in range(12):
        step(dispatcher)
    assert [bool(entry.admitted) for entry in entries] == [True] * 5 + [False] + [True] * 4


@pytest.mark.parametrize("is_shared", [False, True], ids=["its own", "the leaky twin"])
async def test_large_requests_are_spaced_out_for_their_sender_alone(is_shared, monkeypatch):
    if is_shared:
        monkeypatch.setattr(constants, "USUAL_REQUEST_BYTES", 1 << 30)

    async def seconds():
        reply = await w.send("prober", chat())
        return reply.ended - reply.sent

    async with world(shares_policy(ticks=FOLLOWING | {"allowance_per_kb": "2ms"}), main=engine(context=131_072)) as w:
        quiet = await seconds()
        large = asyncio.gather(*(w.send("mate", chat("w" * 1_000_000)) for _ in range(4)))
        await asyncio.sleep(0.3)
        assert (await seconds() > 1.5 * quiet) == is_shared
        await large


async def test_a_prompt_that_is_far_too_long_for_the_model_never_reaches_its_engine():
    async with world(shares_policy(), main=engine(context=8192)) as w:
        reply = await w.send("mate", chat("w" * 140_000, stream=True))
        assert (reply.status, reply.json["error"]["code"], w.received()) == (400, "context_length_exceeded", [])
