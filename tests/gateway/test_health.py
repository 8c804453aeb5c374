"""Closing is for evidence of a leak, or for an engine that was never checked."""

import asyncio
import itertools

import pytest

from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.health import TRANSITIONS
from partywall.net.exchange import JSON
from partywall.net.response import ConnectError
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import DIALECTS
from tests.gateway.test_reloads import hanging
from tests.support.world import PACED, backend, chat, merged, plan_of, policy, world

OFTEN = policy(backends=[backend(check_every="2s", pass_lasts="30m")])


class Refusing(SimApp):
    status, methods = None, ("GET", "POST")

    async def __call__(self, exchange):
        if self.status and exchange.method in self.methods:
            return exchange.outlet.respond(self.status, JSON | {"retry-after": "77"}, b"{}")
        return await super().__call__(exchange)


async def test_only_a_pass_opens_a_route_and_a_leak_costs_three_in_a_row(caplog):
    caplog.set_level("ERROR")
    plan = plan_of(policy()).backends[0]
    for events in itertools.product([*TRANSITIONS["open"], "restart"], repeat=5):
        engine, owed, has_leaked = Engine(plan, None, None, None), 1, False
        for event in events:
            engine.close_all("a test") if event == "restart" else engine.record("chat", event)
            if event == "leak" or (has_leaked and event != "pass"):
                owed, has_leaked = 3, True
            elif event in ("restart", "expiry"):
                owed = 1
            elif event == "pass":
                owed = max(0, owed - 1)
            has_leaked &= owed > 0
            assert ("chat" in engine.open_routes) == (owed == 0), events


@pytest.mark.parametrize(("status", "seconds"), [(503, 1.5), (500, 9), (429, 9), (429, 100)])
async def test_a_busy_engine_is_served_again_the_moment_it_answers(status, seconds):
    async with world(OFTEN, main=(engine := Refusing())) as w:
        engine.status = status
        await asyncio.sleep(seconds)
        engine.status = None
        assert [(await w.send("victim", chat())).status, (await w.send(None, None, "/ready")).status] == [200, 200]


async def test_canaries_that_cannot_get_through_close_nothing():
    async with world(OFTEN, main=(engine := Refusing())) as w:
        engine.status, engine.methods = 503, ("POST",)
        await asyncio.sleep(200)
        engine.status = None
        assert (await w.send("victim", chat())).status == 200


async def test_an_engine_that_says_it_is_busy_is_no_longer_unreachable():
    async with world(OFTEN, main=(engine := Refusing())) as w:
        engine.status, engine.methods = 429, ("GET",)
        w.backend().lost_contact(ConnectError("cannot connect (timed out)"))
        await asyncio.sleep(2)
        assert (await w.send("victim", chat())).status == 200


async def test_running_out_of_descriptors_closes_nothing():
    async def fail(*arguments, **options):
        raise ConnectError("cannot connect (Too many open files)", local=True)

    async with world(OFTEN) as w:
        w.engines["main"].request = fail
        assert (await w.send("victim", chat())).status == 502
        await asyncio.sleep(60)
        del w.engines["main"].request
        assert (await w.send("victim", chat())).status == 200


@pytest.mark.parametrize("absence", ["its process ended", "a proxy answered for it for a long time"])
@pytest.mark.parametrize("leaky", [True, False])
async def test_an_engine_that_may_have_been_replaced_is_checked_before_it_serves(absence, leaky):
    async with world(policy(), main=(engine := Refusing())) as w:
        w.engines["main"].down, engine.status = "ended" in absence, 502
        await asyncio.sleep(2 if "ended" in absence else 40)
        w.engines["main"].down, engine.status = False, None
        engine.settings = SimSettings(unsalted_routes=tuple(DIALECTS) * leaky)
        seen = []
        for _ in range(100):
            seen.append((await w.send("victim", chat())).status)
            await asyncio.sleep(0.02)
    assert (200 in seen, seen[-1]) == ((False, 503) if leaky else (True, 200))


async def test_one_backend_that_hangs_in_its_canaries_does_not_keep_the_gateway_from_being_ready():
    async with world(policy(backends=[backend(), backend("slow")]), slow=hanging()) as w:
        assert [(await w.send(None, None, "/ready")).status, (await w.send("victim", chat())).status] == [200, 200]


@pytest.mark.parametrize(("status", "shown"), [(429, 503), (503, 503), (500, 502)])
async def test_a_request_that_the_engine_turns_away_costs_no_tokens(status, shown):
    async with world(
        policy({"metering": {"per_tenant_query_quota": {"tokens": 5000}}}), main=(engine := Refusing())
    ) as w:
        engine.status, engine.methods = status, ("POST",)
        replies = [await w.send("victim", chat(max_tokens=1000)) for _ in range(8)]
        assert w.account("victim", "tokens").remaining == 5000
    assert (replies[0].status, replies[0].headers.get("retry-after")) == (shown, "2" if shown == 503 else None)
    assert (replies[-1].status, replies[-1].headers["retry-after"]) == (503, "2")


async def test_under_pacing_a_busy_engine_reads_and_costs_like_any_other_failure():
    async def seen(status):
        rules = merged(PACED, metering={"per_tenant_query_quota": {"tokens": 5000}})
        async with world(policy(rules, sensitive=True), main=(engine := Refusing())) as w:
            engine.status, engine.methods = status, ("POST",)
            reply = await w.send("prober", chat())
            balances = [w.account("prober", kind).remaining for kind in ("tokens", "leakage")]
            return reply.status, reply.body, "retry-after" in reply.headers, balances, w.state("prober").events["slips"]

    busy = await seen(429)
    assert busy == await seen(500)
    assert (busy[0], busy[-1]) == (502, 1)


@pytest.mark.parametrize("tier", ["system", "earlier_turn", "second_use", "long"])
async def test_canaries_find_a_tier_that_only_another_role_or_a_repeat_reaches(tier):
    async with world(policy(backends=[backend(canary_kb=8)]), main=SimApp(SimSettings(tier=tier))) as w:
        assert "chat" not in w.backend().open_routes


async def test_a_role_that_is_always_quicker_is_not_taken_for_a_leak(monkeypatch):
    monkeypatch.setattr("partywall.controls.partition.salt_check._SUSPICIOUSLY_QUICK", 100)
    # The simulated engine does not read the `system` field of the Messages route.
    async with world(policy()) as w:
        assert "messages" in w.backend().open_routes


@pytest.mark.parametrize(("models", "status"), [({"models": ["simulated"]}, 200), ({}, 502)], ids=["declared", "not"])
async def test_a_router_that_cannot_list_its_models_is_served_if_the_policy_declares_them(models, status):
    async def router(exchange):
        if exchange.path == "/v1/models":
            exchange.outlet.respond(500, {}, b"{}")
        else:
            await app(exchange)

    app = SimApp()
    async with world(policy(backends=[backend(**models)]), main=router) as w:
        assert (await w.send("prober", chat())).status == status
