"""Two runs that differ only in another tenant's traffic give a tenant the same transcript, or recorded slips."""

import asyncio
import random
from typing import NamedTuple

import pytest

from partywall.controls.padding import release
from partywall.controls.padding.control import Padded
from partywall.controls.padding.framer import Framer
from partywall.gateway.request.lanes import Lanes
from partywall.net.clock import now, sleep_until
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import DIALECTS
from partywall.wire.words import random_text
from tests.support.auditing import audit_app, verdicts
from tests.support.replicas import replicas
from tests.support.virtual import run
from tests.support.world import FAST, PACED, WINDOWS, backend, chat, merged, policy, tenant, world

START = 1100
ROUTES = ["chat", "chat", "completions", "responses", "messages", "embeddings"]
SHARED = {"sensitive_tenants": "shared"}
TWINS = {
    "no masking": {"scheduling": SHARED, "timing": {"pad_to_quantum": "none"}},
    "only the victim padded": {"scheduling": SHARED, "timing": FAST},
}


class Seen(NamedTuple):
    """All that a tenant can see of one request."""

    sent: float
    status: int
    headers: dict
    writes: list
    body: bytes
    ended: float

    def before(self, time):
        return [write for write in self.writes if write[0] < time], self.ended if self.ended < time else None


async def traffic(w, who, seed, count):
    rng = random.Random(seed)

    async def one(at, dialect, body, hang_up):
        await sleep_until(at)
        reply = await w.send(who, body, dialect.path, hang_up_after=hang_up)
        # Ids are random. Everything else that the tenant can see is compared.
        request_id = reply.headers.pop("x-request-id", "?").encode()
        writes = [(round(at, 5), len(data)) for at, data in reply.writes]
        return Seen(at, reply.status, reply.headers, writes, reply.body.replace(request_id, b""), round(reply.ended, 5))

    requests = []
    for _ in range(count):
        dialect = DIALECTS[rng.choice(ROUTES)]
        body = dialect.simple_request(random_text(rng, rng.choice([3, 200])), rng.choice([1, 5, 30]))
        body |= {"stream": rng.random() < 0.7} if dialect.limit_field else {}
        requests.append(one(START + rng.uniform(0, 3), dialect, body, rng.choice([None, None, rng.uniform(0, 0.4)])))
    return await asyncio.gather(*requests)


async def reloading(w, document, count):
    """Reloads that change only the victim's key and quota, at times that depend on its traffic."""
    for number in range(count):
        await sleep_until(START + number / 8)
        victim = tenant("victim", sensitive=True, metering={"rate_limit": {"requests": 1000 + number}})
        victim["keys"] += tenant(f"spare{number}")["keys"]
        await w.reload(document | {"tenants": [victim, tenant("prober")]})


async def prober_transcript(rules, seed, victim_requests, setting="one process", **sim):
    """What the prober saw, and the number of its slips and of overruns."""
    document, engine = policy(rules, sensitive=True), SimApp(SimSettings(jitter=0, **sim))
    # The store is as much slower as the victim is busier.
    rng, slowest = random.Random(seed), 0.0003 * victim_requests * (setting == "slow store")
    async with replicas(document, 1 + (setting == "replicas"), lambda: rng.uniform(0, slowest), main=engine) as fleet:
        w, other = fleet[0], fleet[-1]
        await sleep_until(START - 1)
        seen, *_ = await asyncio.gather(
            traffic(w, "prober", seed, 14),
            traffic(other, "victim", -seed, victim_requests),
            reloading(w, document, victim_requests * (setting == "reloads")),
        )
        await asyncio.sleep(30)
        assert w.runtime.leases.taken == 0
        assert sum(reply.status == 200 for reply in seen) >= 4
        return seen, w.state("prober").events["slips"] + sum(each.gate().overruns for each in fleet if each.gate())


BOTH = merged(WINDOWS, timing={"pad_to_quantum": "all_requests"})
ONE_LANE = merged(PACED, scheduling={"lanes": 1})


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize("setting", ["one process", "replicas", "reloads"])
@pytest.mark.parametrize("rules", [PACED, WINDOWS, BOTH], ids=["paced", "windows", "both"])
def test_the_transcript_is_identical(rules, setting, seed):
    alone, beside = (run(prober_transcript(rules, seed, count, setting)) for count in (0, 25))
    assert (alone[1], beside[1]) == (0, 0)
    assert alone == beside


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize("rules", [PACED, ONE_LANE], ids=["three lanes", "one lane"])
def test_the_stores_latency_does_not_show_under_pacing(rules, seed):
    alone, beside = (run(prober_transcript(rules, seed, count, "slow store")) for count in (0, 25))
    assert (alone[1], beside[1]) == (0, 0)
    assert alone == beside


def test_the_leaky_twin_that_starts_when_it_gets_its_lane_shows_the_latency(monkeypatch):
    take = Lanes.take

    async def from_now(self, tenant, arrived, has_deadlines):
        return (await take(self, tenant, arrived, has_deadlines))[0], now()

    monkeypatch.setattr(Lanes, "take", from_now)
    alone, beside = (run(prober_transcript(ONE_LANE, 1, count, "slow store")) for count in (0, 25))
    assert (alone != beside, beside[1]) == (True, 0)


@pytest.mark.parametrize("held", [True, False], ids=["held", "leaky twin"])
def test_the_time_taken_to_compose_a_frame_does_not_show(held, monkeypatch):
    if not held:
        monkeypatch.setattr(release, "_HOLD_SECONDS", 0)
    compose = Framer.compose

    async def write_times(composing):
        def slowly(*arguments):
            asyncio.get_running_loop().spend(composing)
            return compose(*arguments)

        monkeypatch.setattr(Framer, "compose", slowly)
        async with world(policy(PACED, sensitive=True)) as w:
            await sleep_until(START)
            return [round(at, 7) for at, _ in (await w.send("prober", chat(stream=True))).writes]

    assert (run(write_times(0.0001)) == run(write_times(0.0005))) == held


SLOW_ENGINE = {"prefill": 0.0003, "decode": 0.002}


@pytest.fixture
def misses(monkeypatch):
    """Gives a run's transcript and, by the start of each of the prober's replies that slipped, (when, how)."""
    releases, begin = [], Padded.start

    def recording(self, recipient, start):
        releases.append((recipient.ticket.tenant, start, begin(self, recipient, start)))
        return releases[-1][2]

    def observe(*arguments, **sim):
        releases.clear()
        seen, count = run(prober_transcript(*arguments, **sim))
        slipped = [(start, each, each._pacer.slip) for who, start, each in releases if who == "prober"]
        found = {round(at, 5): (each._origin + slip.frame * each._quantum, slip) for at, each, slip in slipped if slip}
        assert len(found) == count
        return seen, found

    monkeypatch.setattr(Padded, "start", recording)
    return observe


@pytest.mark.parametrize("seed", range(1, 7))
def test_a_slip_changes_only_its_own_reply_and_only_from_its_missed_frame(misses, seed):
    # With a lane each and no order, nothing ties one reply to another.
    rules = merged(PACED, scheduling={"lanes": 32, "ordering_leak_mitigation": False})
    (alone, slips_alone), (beside, slips_beside) = (misses(rules, seed, count, **SLOW_ENGINE) for count in (0, 25))
    assert slips_alone != slips_beside
    for one, other in zip(alone, beside, strict=True):
        slips = [found.get(round(one.sent, 5)) for found in (slips_alone, slips_beside)]
        if slips[0] == slips[1]:
            assert one == other
        else:
            missed_at = min(slip[0] for slip in slips if slip)
            assert one.before(missed_at) == other.before(missed_at)


@pytest.mark.parametrize("seed", range(1, 7))
def test_where_replies_queue_nothing_differs_before_the_first_slip_that_differs(misses, seed):
    (alone, slips_alone), (beside, slips_beside) = (misses(PACED, seed, count, **SLOW_ENGINE) for count in (0, 25))
    first = min(at for at, _ in set(slips_alone.values()) ^ set(slips_beside.values()))
    assert [reply.before(first) for reply in alone] == [reply.before(first) for reply in beside]


@pytest.mark.parametrize("twin", TWINS)
def test_the_leaky_twins_differ_with_nothing_recorded(twin):
    (alone, _), (beside, slips) = (run(prober_transcript(TWINS[twin], 1, count)) for count in (0, 25))
    assert (alone != beside, slips) == (True, 0)


@pytest.mark.parametrize(
    ("rules", "verdict"),
    [(PACED, "none_detected"), (WINDOWS, "none_detected"), *((twin, "leak") for twin in TWINS.values())],
    ids=["paced", "windows", *TWINS],
)
async def test_the_audit_agrees(rules, verdict):
    async with world(policy(rules, sensitive=True), main=SimApp(SimSettings(prefill=0.00008))) as w:
        channels = "batching,arrival" + ",ordering/batching" * (verdict != "leak")
        assert set(verdicts(await audit_app(w.app, channels, resolution=0.35)).values()) == {verdict}


@pytest.mark.parametrize(("padding", "verdict"), [("sensitive_requests", "none_detected"), ("none", "leak")])
async def test_padding_closes_the_watchers_channels(padding, verdict):
    rules = {"scheduling": SHARED, "timing": FAST | {"pad_to_quantum": padding, "speculative_decoding": "allowed"}}
    engine = SimApp(SimSettings(speculation="private"))
    async with world(policy(rules, sensitive=True, backends=[backend(speculation="private")]), main=engine) as w:
        assert set(verdicts(await audit_app(w.app, "speculation,token-length", resolution=0.35)).values()) == {verdict}


async def test_noise_only_slows_the_audit():
    needed = []
    for noise in ("none", "15ms", "60ms"):
        async with world(policy({"timing": {"noise": noise}, "caching": {"kv_cache_scope": "shared"}})) as w:
            needed.append((await audit_app(w.app, "cache", resolution=0.15, max_trials=900)).channels[0].detected_at)
    assert needed[0] < needed[1] < needed[2]
