"""Canaries behind one URL that hides replicas or ranks."""

import asyncio
import itertools
import json
import random
import zlib

import pytest

from partywall.controls.partition import timing
from partywall.controls.partition.core.evidence import RISK, Bet, evidence_needed, partitions_needed, texts_needed
from partywall.controls.partition.salt_check import SaltCheck
from partywall.controls.partition.slot_check import SlotCheck
from partywall.gateway.engine import canary as sender
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.health import Finding
from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import CHAT, DIALECTS
from tests.support.fleet import ROUTINGS, Fleet, losing_the_salt, peek
from tests.support.scripted import Slots
from tests.support.world import WINDOWS, backend, chat, policy, tenant, world

LEAKY = {"unsalted_routes": tuple(DIALECTS)}
SMALL = {"scheduling": {"max_prompt_kb": 0.5}}
NOISY = {"report_cache": False, "prefill": 0.0002, "jitter": 0.002}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    rng = random.Random(0)
    for module in (sender, timing):
        monkeypatch.setattr(module, "rng", rng)


class ByBody(Fleet):
    async def _choose(self, exchange):
        return zlib.crc32(await peek(exchange))


def fleet(count, routing, **sim):
    return (ByBody if routing == "by body" else Fleet)(count, routing, **sim)


async def findings(app, starts, **settings):
    """What the check of a route that has never opened finds, time after time."""
    async with world(policy(SMALL, backends=[backend(check_every="100d", **settings)])) as w:
        w.engines["main"].app = app
        return {await SaltCheck(Sender(w.backend(), CHAT, "simulated"), opening=True).run() for _ in range(starts)}


@pytest.mark.parametrize(
    ("routing", "sim"), [("at random", {}), ("at random", NOISY)], ids=["by counts", "by the clock"]
)
async def test_four_replicas_that_ignore_the_salt_never_open_in_200_starts(routing, sim):
    assert Finding.PASSED not in await findings(fleet(4, routing, **LEAKY, **sim), 200)


@pytest.mark.parametrize("sim", [{}, NOISY], ids=["by counts", "by the clock"])
@pytest.mark.parametrize("routing", [*ROUTINGS, "by body"])
async def test_the_salt_decides_however_requests_are_routed(routing, sim):
    assert await findings(fleet(8, routing, **LEAKY, **sim), 4) == {Finding.LEAKS}
    assert await findings(fleet(4, routing, **sim), 1) == {Finding.PASSED}


async def test_the_leaky_twin_with_one_probe_opens_leaky_replicas(monkeypatch):
    async def one_probe(self, canary):
        return await self._any_hit(canary, 1)

    monkeypatch.setattr(SaltCheck, "_counts_show_a_leak", one_probe)
    monkeypatch.setattr(SaltCheck, "_try_larger", lambda self: asyncio.sleep(0, Finding.PASSED))
    assert Finding.PASSED in await findings(fleet(4, "by body", **LEAKY), 10)


@pytest.mark.parametrize("routing", ["at random", "by prefix", "by body"])
async def test_one_leaky_replica_among_those_declared_is_found(routing):
    app = fleet(4, routing)
    app.replicas[2] = SimApp(SimSettings(**LEAKY))
    assert await findings(app, 10, replicas=4, router_follows="prompts") == {Finding.LEAKS}


class Unequal(Fleet):
    """Routes by salt, and the first that it sees belongs to the quickest replica."""

    first = None

    async def _choose(self, exchange):
        salt = json.loads(await peek(exchange))["cache_salt"]
        self.first = self.first or salt
        index = (zlib.crc32(salt.encode()) - zlib.crc32(self.first.encode())) % len(self.replicas)
        await asyncio.sleep(0.01 * bool(index))
        return index


async def test_a_quicker_replica_is_not_taken_for_a_partitions_own_cache():
    app = Unequal(8, "by salt", **LEAKY, report_cache=False, prefill=0.001)
    async with world(policy(SMALL, backends=[backend(check_every="100d")])) as w:
        w.engines["main"].app = app
        for _ in range(10):
            app.first = None
            assert await SaltCheck(Sender(w.backend(), CHAT, "simulated"), opening=True).run() is not Finding.PASSED


async def test_the_tries_of_one_check_share_its_risk(monkeypatch):
    asked = []

    async def judge(self, needed):
        asked.append(needed)
        return Finding.NO_REUSE

    async with world(policy(backends=[backend(check_every="100d")])) as w:
        w.engines["main"].app = SimApp(SimSettings(**NOISY))
        monkeypatch.setattr(timing.TimingCheck, "judge", judge)
        await SaltCheck(Sender(w.backend(), CHAT, "simulated"), opening=True).run()
    assert len(asked) > 1
    assert sum(2 ** (evidence_needed(8) - needed) for needed in asked) <= 1


def rejecting(is_rejected, engine):
    async def app(exchange):
        if (body := await peek(exchange)) and is_rejected(body):
            return exchange.outlet.respond(400, JSON, b"{}")
        if body:
            exchange.add_body((await exchange.body()).replace(b'"other"', b'"simulated"'))
        return await engine(exchange)

    return app


async def test_a_model_reaches_only_the_routes_on_which_it_passed():
    app = rejecting(lambda body: b'"other"' in body and b"Canary" in body and b'"prompt"' in body, SimApp())
    async with world(policy(SMALL, backends=[backend(models=["simulated", "other"])]), main=app) as w:
        asks = [{"model": model, "prompt": "hello"} for model in ("simulated", "other")]
        assert [(await w.send("victim", ask, "/v1/completions")).status for ask in asks] == [200, 404]
        assert (await w.send("victim", chat(model="other"))).status == 200


@pytest.mark.parametrize("answers", [(True, False), (False,)], ids=["part-way", "wholly"])
async def test_a_model_whose_canaries_are_rejected_does_not_open_on_anothers_pass(answers):
    answer = itertools.cycle(answers)
    app = rejecting(lambda body: b'"other"' in body and b"Canary" in body and not next(answer), SimApp())
    async with world(policy(SMALL, backends=[backend(models=["simulated", "other"])]), main=app) as w:
        assert (await w.send("victim", chat(model="other"))).status == (503 if any(answers) else 404)
        assert (await w.send("victim", chat())).status == (503 if any(answers) else 200)
        answer = itertools.repeat(True)
        await asyncio.sleep(700)
        assert (await w.send("victim", chat(model="other"))).status == 200


async def test_a_leak_that_was_seen_outlasts_a_rejected_canary():
    large = itertools.count()
    engine = losing_the_salt(lambda body, _: len(body) > 500_000)
    app = rejecting(lambda body: len(body) > 500_000 and next(large) >= 2, engine)
    async with world(policy(backends=[backend(check_every="100d", replicas=2, router_follows="load")])) as w:
        w.engines["main"].app = app
        assert await SaltCheck(Sender(w.backend(), CHAT, "simulated"), opening=True).run() is Finding.LEAKS_WHEN_LARGE


async def test_slots_do_not_open_if_tenants_took_the_slot_before_every_repeat(monkeypatch):
    async def displaced(*_, **__):
        return sender.Reading(0.1, counted=False, slot_was_warm=False, usage=None)

    async with world(policy(backends=[backend(engine="llama.cpp")]), main=Slots(1)) as w:
        monkeypatch.setattr(Sender, "send", displaced)
        assert await SlotCheck(Sender(w.backend(), CHAT, "simulated"), opening=True).run() is Finding.UNCLEAR


@pytest.mark.parametrize("replicas", [2, 4, 8, 64])
def test_the_stated_chances(replicas):
    miss, sent = 1 - 1 / replicas, partitions_needed(replicas)
    at_most_once = [miss**n + n * miss ** (n - 1) / replicas for n in (sent - 1, sent)]
    assert at_most_once[1] <= RISK < at_most_once[0]
    assert miss ** texts_needed(replicas) <= RISK
    won, lost, lucky = Bet(), Bet(), Bet()
    won.settle(True), lost.settle(False)
    assert (2**won.evidence + 2**lost.evidence) / 2 == pytest.approx(1)
    for _ in range(replicas - 1):
        lucky.settle(True)
    assert 2 ** (lucky.evidence - evidence_needed(replicas)) == pytest.approx(RISK)


async def test_replicas_that_honour_the_salt_open_and_serve():
    async with world(policy(SMALL), main=Fleet(4, "at random")) as w:
        assert {(await w.send(who, chat())).status for who in ("victim", "prober") * 4} == {200}


@pytest.mark.parametrize("sim", [{}, {"report_cache": False}], ids=["by counts", "by the clock"])
@pytest.mark.parametrize(
    "is_large",
    [lambda body, _: len(body) > 500_000, lambda _, request: len(json.dumps(request)) > 8192],
    ids=["body", "prompt"],
)
async def test_a_salt_that_is_lost_only_on_large_requests_is_found(is_large, sim, caplog):
    async with world(policy(backends=[backend(canary_kb=10)]), main=losing_the_salt(is_large, **sim)) as w:
        assert (await w.send("victim", chat())).status == 503
    assert "large request" in next(record.fields["cause"] for record in caplog.records if record.msg == "route_closed")


class Ranks(Fleet):
    async def __call__(self, exchange):
        if exchange.path == "/server_info":
            return exchange.outlet.respond(200, JSON, json.dumps({"dp_size": 3}).encode())
        if exchange.path == "/metrics":
            series = "".join(f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} 0.0\n' for rank in range(3))
            return exchange.outlet.respond(200, JSON, series.encode())
        return await super().__call__(exchange)

    async def _choose(self, exchange):
        return int(exchange.headers.get("x-data-parallel-rank") or await super()._choose(exchange))


@pytest.mark.parametrize(("settings", "hits"), [({}, True), ({"engine": "sglang"}, True), ({"ranks": 1}, False)])
async def test_a_tenant_stays_on_its_rank_and_cannot_choose_it(settings, hits, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", "a secret for the test")
    names = [f"t{number}" for number in range(12)]
    document = policy(
        SMALL | {"caching": {"show_cache_counters": True}},
        tenants=list(map(tenant, names)),
        backends=[backend(**settings)],
    )
    async with world(document, main=Ranks(3, "in turn")) as w:
        for name in names:
            for rank in "01":
                reply = await w.send(name, chat("word " * 40), headers={"x-data-parallel-rank": rank})
            assert (reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == hits
        used = {
            headers.get("x-data-parallel-rank") for _, headers, body in w.engines["main"].sent if b"word word" in body
        }
    assert used == ({"0", "1", "2"} if hits else {None})


async def test_llama_behind_a_balancer_never_opens_since_a_slots_tag_would_be_of_one_replica(caplog):
    app = Fleet(2, "at random")
    app.replicas = [Slots(1), Slots(1)]
    async with world(policy(backends=[backend(engine="llama.cpp")]), main=app) as w:
        for _ in range(30):
            assert (await w.send("victim", {"prompt": "x", "max_tokens": 1}, "/v1/completions")).status == 503
            await asyncio.sleep(600)
    assert "balancer" in next(record.fields["advice"] for record in caplog.records if record.msg == "route_closed")


@pytest.mark.parametrize("continues", [True, False])
async def test_a_reply_is_resumed_only_on_an_engine_that_goes_on_from_its_text(continues):
    engine = SimApp()

    async def app(exchange):
        exchange.add_body(
            (await exchange.body()).replace(
                b'"continue_final_message"', b'"continue_final_message"' if continues else b'"x"'
            )
        )
        await engine(exchange)

    async with world(policy(WINDOWS, sensitive=True), main=app) as w:
        assert (await w.send("prober", chat(max_tokens=64))).status == (200 if continues else 400)


@pytest.mark.parametrize("shows", [True, False])
async def test_speculation_that_cannot_be_checked_is_said_to_be(shows, caplog):
    engine = SimApp()

    async def app(exchange):
        return (
            await engine(exchange) if shows or exchange.path != "/metrics" else exchange.outlet.respond(200, JSON, b"")
        )

    async with world(policy(), main=app):
        assert ("speculation_unchecked" not in caplog.messages) == shows
