"""What `check`, `calibrate` and a client are told of windows, pacing and padding."""

import random

import pytest

from partywall.calibrate.deadlines import DeadlineCalibration
from partywall.calibrate.driver import driving
from partywall.errors import UserError
from partywall.policy.resolve import PolicyProblems
from partywall.report.check.assessment import assess
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.words import random_text
from tests.support.virtual import MemoryTransport
from tests.support.world import backend, chat, merged, plan_of, policy, tenant, world

THIRTY = [tenant(f"team-{number}", sensitive=number < 3) for number in range(30)]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def test_check_gives_the_engines_real_concurrency_and_what_a_window_costs_the_others():
    sensitive, *_, ordinary = assess(plan_of(policy(tenants=THIRTY)))
    assert "runs 4 at once for the 27 tenants of its turn together" in ordinary.terms["concurrent requests"]
    assert sensitive.terms["what it costs the others"].startswith("17% of main, and 5s more of waiting")
    roomy = assess(plan_of(policy(tenants=THIRTY, backends=[backend(slots=256)])))[-1]
    assert roomy.terms["concurrent requests"] == "4"


def test_a_prompt_cap_that_no_turn_fits_names_a_window_that_does():
    rules = {"scheduling": {"max_prompt_kb": 100}}
    warning = assess(plan_of(policy(rules, sensitive=True)))[0].warnings[0]
    assert "only 22.0 kB fit" in warning and "`window` above 20.6" in warning
    mended = assess(plan_of(policy(merged(rules, scheduling={"window": "20.7s"}), sensitive=True)))[0]
    assert not any("max_prompt_kb" in each for each in mended.warnings)


async def test_a_client_can_tell_that_the_gateway_capped_its_reply_and_check_warns():
    document = policy({"caching": {"unsalted_caches": "allowed"}}, sensitive=True)
    assert any("cut at 85 tokens" in each for each in assess(plan_of(document))[0].warnings)
    async with world(document) as w:
        cut = await w.send("victim", chat(tools=TOOLS, max_tokens=None))
        assert cut.headers["x-partywall-max-tokens"] == str(cut.json["usage"]["completion_tokens"]) == "88"
        assert "x-partywall-max-tokens" not in (await w.send("victim", chat(tools=TOOLS))).headers


@pytest.mark.parametrize("until", ["deadline", "reply", "auto"])
async def test_padding_until_the_reply_keeps_a_cache_hits_speed(until):
    document = policy({"timing": {"pad_until": until}}, tenants=[tenant("agent", sensitive=True)])
    (checked,) = assess(plan_of(document))
    assert any("pad_until" in each for each in checked.warnings) == (until == "deadline")
    waits = ("650ms", "20.45s") if until == "deadline" else ("50ms", "50ms")
    assert "{} after a prompt of 1 kB, and {} after a prompt of 100 kB".format(*waits) in checked.terms["added wait"]
    async with world(document) as w:
        for _ in range(2):
            reply = await w.send("agent", chat(random_text(random.Random(0), 6000), stream=True))
        assert {len(data) for _, data in reply.writes} == {512} and len(reply.text.split()) == 4
        assert (reply.ended - reply.sent < 1) == (until != "deadline")


@pytest.mark.parametrize("timing", [{"pad_to_quantum": "all_requests"}, {"speculative_decoding": "padded"}])
def test_padding_until_the_reply_is_refused_where_a_deadline_is_the_protection(timing):
    with pytest.raises(PolicyProblems, match="cannot be reply"):
        plan_of(policy({"timing": timing | {"pad_until": "reply"}}, sensitive=True))


async def test_calibrate_names_caps_that_fit_the_engines_context():
    async def calibrate(rules):
        plan = plan_of(policy(rules, sensitive=True)).backends[0]
        async with driving(plan, MemoryTransport(app), random.Random(0), dense=False) as driver:
            return await DeadlineCalibration(driver).run(4, 60, 0.1)

    app = SimApp(SimSettings(context=2048))
    with pytest.raises(UserError, match=r"2,048 tokens fits `max_prompt_kb: 3\.7` and `max_tokens: 1024`"):
        await calibrate({})
    assert (await calibrate({"scheduling": {"max_prompt_kb": 3.7}})).samples
