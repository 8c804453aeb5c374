"""Two runs that differ only in another tenant's traffic give a tenant the same transcript, or recorded slips."""

import asyncio
import random

import pytest

from partywall.gateway.release import scheduled
from partywall.gateway.release.framer import Framer
from partywall.net.clock import sleep_until
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import DIALECTS
from partywall.wire.words import random_text
from tests.support.auditing import audit_app, verdicts
from tests.support.virtual import run
from tests.support.world import FAST, PACED, WINDOWS, backend, chat, merged, policy, world

START = 1100
ROUTES = ["chat", "chat", "completions", "responses", "messages", "embeddings"]
SHARED = {"sensitive_tenants": "shared"}
TWINS = {
    "no masking": {"scheduling": SHARED, "timing": {"pad_to_quantum": "none"}},
    "only the victim padded": {"scheduling": SHARED, "timing": FAST},
}


async def traffic(w, who, seed, count):
    rng = random.Random(seed)

    async def one(at, dialect, body, hang_up):
        await sleep_until(at)
        reply = await w.send(who, body, dialect.path, hang_up_after=hang_up)
        # Ids are random. Everything else that the tenant can see is compared.
        request_id = reply.headers.pop("x-request-id", "?").encode()
        writes = [(round(at, 7), len(data)) for at, data in reply.writes]
        return reply.status, reply.headers, writes, reply.body.replace(request_id, b""), round(reply.ended, 7)

    requests = []
    for _ in range(count):
        dialect = DIALECTS[rng.choice(ROUTES)]
        body = dialect.simple_request(random_text(rng, rng.choice([3, 200])), rng.choice([1, 5, 30]))
        body |= {"stream": rng.random() < 0.7} if dialect.limit_field else {}
        requests.append(one(START + rng.uniform(0, 3), dialect, body, rng.choice([None, None, rng.uniform(0, 0.4)])))
    return await asyncio.gather(*requests)


async def prober_transcript(rules, seed, victim_requests, **sim):
    async with world(policy(rules, sensitive=True), main=SimApp(SimSettings(jitter=0, **sim))) as w:
        await sleep_until(START - 1)
        seen, _ = await asyncio.gather(traffic(w, "prober", seed, 14), traffic(w, "victim", -seed, victim_requests))
        await asyncio.sleep(10)
        assert w.runtime.leases.taken == 0
        assert sum(status == 200 for status, *_ in seen) >= 4
        gate = w.runtime.config.backends["main"].gate
        return seen, w.state("prober").events["slips"] + (gate.overruns if gate else 0)


@pytest.mark.parametrize("seed", range(1, 9))
@pytest.mark.parametrize(
    "rules",
    [PACED, WINDOWS, merged(WINDOWS, timing={"pad_to_quantum": "all_requests"})],
    ids=["paced", "windows", "both"],
)
def test_the_transcript_is_identical(rules, seed):
    (alone, slips_alone), (beside, slips_beside) = (run(prober_transcript(rules, seed, count)) for count in (0, 25))
    assert (slips_alone, slips_beside) == (0, 0)
    assert alone == beside


@pytest.mark.parametrize("held", [True, False], ids=["held", "leaky twin"])
def test_the_time_taken_to_compose_a_frame_does_not_show(held, monkeypatch):
    if not held:
        monkeypatch.setattr(scheduled, "_HOLD_SECONDS", 0)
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


def test_with_tight_deadlines_every_difference_is_a_recorded_slip():
    tight = merged(PACED, timing={"first_token": "8ms", "per_prompt_kb": "20ms", "per_token": "4ms"})
    differed = []
    for seed in range(1, 21):
        (alone, slips_alone), (beside, slips) = (run(prober_transcript(tight, seed, count)) for count in (0, 25))
        assert alone == beside or slips_alone + slips > 0
        differed.append(alone != beside)
    assert set(differed) == {True, False}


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
        assert set(verdicts(await audit_app(w.app, channels)).values()) == {verdict}


@pytest.mark.parametrize(("padding", "verdict"), [("sensitive_requests", "none_detected"), ("none", "leak")])
async def test_padding_closes_the_watchers_channels(padding, verdict):
    rules = {"scheduling": SHARED, "timing": FAST | {"pad_to_quantum": padding, "speculative_decoding": "allowed"}}
    engine = SimApp(SimSettings(speculation="private"))
    async with world(policy(rules, sensitive=True, backends=[backend(speculation="private")]), main=engine) as w:
        assert set(verdicts(await audit_app(w.app, "speculation,token-length")).values()) == {verdict}


async def test_noise_only_slows_the_audit():
    needed = []
    for noise in ("none", "15ms", "60ms"):
        async with world(policy({"timing": {"noise": noise}, "caching": {"kv_cache_scope": "shared"}})) as w:
            needed.append((await audit_app(w.app, "cache", resolution=0.15, max_trials=900)).channels[0].detected_at)
    assert needed[0] < needed[1] < needed[2]
