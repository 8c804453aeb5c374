"""Overruns: all that a tenant sees of another's turn is which turns were cancelled, and each of those is paid for."""

import asyncio
import itertools
import math

import pytest

from partywall.controls.windows.core.boundaries import Boundaries, overrun_bits
from partywall.controls.windows.turn import TurnSlot
from partywall.gateway.quota.terms import overrun_account
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.replicas import replicas
from tests.support.scripted import Scripted, Slots
from tests.support.world import WINDOWS, backend, chat, merged, plan_of, policy, world

UNPADDED_WINDOWS = merged(WINDOWS, timing={"pad_to_quantum": "none"})
DOCUMENT = policy(UNPADDED_WINDOWS, sensitive=True)


async def victims_turn(w):
    start = next(turn.start for turn in w.gate().calendar.from_time(now() + 1) if turn.owner == "victim")
    await sleep_until(start)
    return start


def overrunning(seconds):
    async def dawdle(exchange, body):
        await asyncio.sleep(seconds)
        exchange.outlet.respond(400, JSON, b"{}")

    return Scripted(dawdle)


async def test_an_overrun_cancels_the_next_turn_however_long_it_is():
    async def probe_ends(seconds):
        async with world(policy(UNPADDED_WINDOWS, sensitive=True), main=overrunning(seconds)) as w:
            gate = w.gate()
            start = await victims_turn(w)
            before = gate.budget.remaining
            _, probe = await asyncio.gather(w.send("victim", chat("scripted")), w.send("prober", chat()))
            return round(probe.ended - start, 2), gate.overruns, (before - gate.budget.remaining) // gate.price

    punctual, slightly, badly = [await probe_ends(seconds) for seconds in (0.1, 0.16, 0.3)]
    assert punctual[1:] == (0, 0)
    assert slightly == badly == (pytest.approx(punctual[0] + 0.35, abs=0.011), 1, 1)


async def test_a_spent_allowance_closes_the_backend():
    rules = merged(UNPADDED_WINDOWS, scheduling={"lanes": 1}, metering={"overrun_allowance_bits": 50})
    async with world(policy(rules, sensitive=True), main=overrunning(0.2)) as w:
        replies = await asyncio.gather(*(w.send("victim", chat("scripted")) for _ in range(3)))
        codes = [reply.json["error"]["code"] for reply in replies]
    assert codes == ["engine_rejected", "engine_rejected", "overrun_allowance_spent"]


async def test_an_overrun_on_one_replica_cancels_the_turn_on_the_other():
    async def probe_ends(seconds):
        async with replicas(DOCUMENT, 2, main=overrunning(seconds)) as (one, other):
            start = await victims_turn(one)
            _, probe = await asyncio.gather(one.send("victim", chat("scripted")), other.send("prober", chat()))
            return probe.ended - start

    assert await probe_ends(0.2) == pytest.approx(await probe_ends(0.1) + 0.35, abs=0.002)


async def test_a_call_that_outlasts_a_cancelled_turn_is_aborted():
    async with world(DOCUMENT, main=overrunning(100)) as w:
        start = await victims_turn(w)
        reply = await w.send("victim", chat("scripted"))
        await asyncio.sleep(2)
        assert (reply.status, reply.ended - start < 0.4, w.gate().overruns) == (504, True, 2)
        assert (await w.send("prober", chat())).status == 200


async def ends_by_overruns():
    """The engine is slower than calibrated, and goes on with a prompt after the gateway has given up on it."""
    found = {}
    for words in range(200, 330, 10):
        engine = SimApp(SimSettings(jitter=0))
        async with world(DOCUMENT, main=engine) as w:
            start = await victims_turn(w)
            engine.engine.settings = SimSettings(jitter=0, prefill=0.002)
            _, probe = await asyncio.gather(w.send("victim", chat("word " * words)), w.send("prober", chat("a")))
            found.setdefault(w.gate().overruns, set()).add(round(probe.ended - start, 4))
    return found


async def test_turns_are_cancelled_and_charged_until_an_aborted_engine_is_seen_to_be_idle():
    found = await ends_by_overruns()
    assert len(found) > 1
    assert all(len(ends) == 1 for ends in found.values())


async def test_the_leaky_twin_that_takes_an_aborted_engine_for_idle_shows_the_prompts_length(monkeypatch):
    async def assume(self):
        return True

    monkeypatch.setattr(TurnSlot, "_engine_is_idle", assume)
    assert max(map(len, (await ends_by_overruns()).values())) > 2


async def test_a_slots_quarantine_is_charged_for_every_turn_that_it_crosses():
    document = policy(UNPADDED_WINDOWS, sensitive=True, backends=[backend(engine="llama.cpp", timeout="100ms")])
    async with world(document, main=Slots(1)) as w:
        start = await victims_turn(w)
        body = {"prompt": "x", "max_tokens": 1}
        lost, probe = await asyncio.gather(
            w.send("victim", body | {"temperature": 1}, "/v1/completions"), w.send("prober", body, "/v1/completions")
        )
        assert (lost.status, probe.status, probe.ended - start > 5) == (504, 200, True)
        assert w.gate().overruns >= 2 * math.floor(5 / 0.35)


async def test_tenants_in_different_turns_share_no_connection():
    async with world(DOCUMENT) as w:
        transport, pools = w.engines["main"], {}
        request = transport.request

        def recording(method, path, headers, body=b"", **options):
            pools.setdefault(b"mine" in body, set()).add(options.get("pool"))
            return request(method, path, headers, body, **options)

        transport.request = recording
        await asyncio.gather(w.send("victim", chat("mine")), w.send("prober", chat()))
    assert pools[True].isdisjoint(pools[False] - {None})


def open_turns(busy, affordable):
    """Which turns another replica would see cancelled, and how many overruns were paid for."""
    boundaries, seen, paid = Boundaries(), [], 0
    boundaries.fund(affordable > 0)
    for turn, is_busy in enumerate(busy):
        was_funded = boundaries.funded
        boundaries.close(is_busy)
        paid += was_funded and not boundaries.funded
        boundaries.fund(paid < affordable)
        boundaries.open(turn, overran_elsewhere=False)
        assert boundaries.open_turn is None or not (is_busy or paid >= affordable)
        seen.append(boundaries.overran)
    return tuple(seen), paid


@pytest.mark.parametrize("affordable", [1, 2, 3, 12])
def test_the_cancelled_turns_of_a_period_obey_krafts_inequality(affordable):
    rules = merged(WINDOWS, metering={"leakage_period": "1.75s", "overrun_allowance_bits": 100})
    (plan,) = plan_of(policy(rules, sensitive=True)).backends
    terms = overrun_account(plan)
    price, for_punctual_turns = overrun_bits(plan.turns, terms.period), 100 - terms.limit / 1000
    paid = dict(open_turns(busy, affordable) for busy in itertools.product((False, True), repeat=12))
    assert len(paid) > 12
    # A period of 1.75 s touches at most 12 turns. The first overrun that cannot be paid for shuts the backend.
    shut = {seen for seen in paid if sum(seen) > affordable}
    assert all(all(seen[[i for i, overran in enumerate(seen) if overran][affordable] :]) for seen in shut)
    weights = [2 ** -(for_punctual_turns + count * price) for seen, count in paid.items() if seen not in shut]
    assert sum(weights) <= 1 < sum(weights) * 2**for_punctual_turns
