"""Where an engine samples all unseeded requests from one stream, a reply's text counts the tokens of others."""

import json

import pytest

from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.shares import SECRET, engine, shares_policy
from tests.support.virtual import run
from tests.support.world import PACED, WINDOWS, backend, chat, policy, world

PROTECTED = {"shares": shares_policy(), "windows": policy(WINDOWS, sensitive=True), "pacing": policy(PACED)}
PROTECTED["a partition alone"] = policy()


@pytest.fixture(autouse=True)
def secret(nothing_crashes_in_the_background, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())


def texts(document, victims_tokens, **fields):
    async def scenario():
        app = engine(samples=True) if "control" in document["backends"][0] else SimApp(SimSettings(samples=True))
        async with world(document, main=app) as w:
            await w.send("victim", chat(max_tokens=victims_tokens))
            return [(await w.send("prober", chat(max_tokens=8, **fields))).text for _ in range(2)]

    return run(scenario())


@pytest.mark.parametrize("fields", [{}, {"seed": None}, {"seed": -1}], ids=str)
@pytest.mark.parametrize("control", PROTECTED)
def test_sampled_text_does_not_follow_another_tenants_tokens(control, fields):
    first, second = texts(PROTECTED[control], 3, **fields)
    assert [first, second] == texts(PROTECTED[control], 7, **fields) and first != second


def test_the_leaky_twin_adds_no_seeds():
    document = policy({"requests": {"add_seeds": False}})
    assert texts(document, 3) != texts(document, 7)


@pytest.mark.parametrize("control", PROTECTED)
def test_a_clients_own_seed_is_kept(control):
    assert len(set(texts(PROTECTED[control], 3, seed=0))) == 1


@pytest.mark.parametrize(("plugin", "statuses"), [(True, [200, 200]), (False, [400, 200])])
async def test_a_route_that_cannot_be_seeded_serves_only_greedy_requests(plugin, statuses):
    async with world(PROTECTED["windows"], main=SimApp(SimSettings(plugin=plugin))) as w:
        replies = [await w.send("prober", chat(**fields), "/v1/messages") for fields in ({}, {"temperature": 0})]
        assert [reply.status for reply in replies] == statuses
        assert plugin or "install Partywall" in replies[0].json["error"]["message"]
        assert "partywall_seed" in w.received()[0]["vllm_xargs"]


@pytest.mark.parametrize(("is_deterministic", "statuses"), [(True, [200, 200, 400]), (False, [400, 200, 400])])
async def test_sglang_honours_seeds_only_when_it_is_deterministic(is_deterministic, statuses):
    app = SimApp()

    async def sglang(exchange):
        if exchange.path != "/server_info":
            return await app(exchange)
        exchange.outlet.respond(200, {}, json.dumps({"enable_deterministic_inference": is_deterministic}).encode())
        return None

    async with world(policy(PACED, backends=[backend(engine="sglang")]), main=sglang) as w:
        bodies = [chat(), chat(temperature=0), chat(min_p=0.1)]
        assert [(await w.send("prober", body)).status for body in bodies] == statuses


@pytest.mark.parametrize(
    ("field", "largest", "larger"),
    [
        ("stop", "x" * 1024, "x" * 1025),
        ("stop", ["x" * 1024], ["x", "x" * 1025]),
        ("stop_token_ids", [1] * 64, [1] * 65),
        ("allowed_token_ids", [1] * 1024, [1] * 1025),
        ("logit_bias", dict.fromkeys(range(1024), 1), dict.fromkeys(range(1025), 1)),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_a_field_whose_work_grows_with_its_length_is_bounded(field, largest, larger):
    async with world(shares_policy(), main=engine()) as w:
        served, refused = [await w.send("prober", chat(**{field: value})) for value in (largest, larger)]
        assert (served.status, refused.status, refused.json["error"]["param"]) == (200, 400, field)
