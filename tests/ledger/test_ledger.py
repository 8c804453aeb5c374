import asyncio
import itertools
from functools import cache
from types import SimpleNamespace

import pytest

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.pacing.core.pacer import Pacer, horizon
from partywall.controls.pacing.core.prices import slip_bits, slip_positions
from partywall.controls.pacing.core.timetable import Timetable
from partywall.controls.windows.core.calendar import Calendar
from partywall.policy.rules import Timing
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.auditing import audit_app
from tests.support.world import PACED, InlineStore, chat, merged, policy, tenant, world

UNMASKED = {"scheduling": {"sensitive_tenants": "shared"}, "timing": {"pad_to_quantum": "none"}}
COSTS = Costs(
    Timing.model_validate({"quantum": "1s", "first_token": "1s", "per_prompt_kb": "0s", "per_token": "1s"}), 0
)


def transcripts(streamed, strict):
    """What the pacer shows of one two-token reply, and its cost, for every way that an engine could behave."""
    found = {}
    for *arrivals, end_at in itertools.combinations_with_replacement(range(17), 3):
        for failure in (None, "rejected", "failed"):
            reply, seen = SimpleNamespace(units=0, complete=False, tokens=2, failure=None), []
            pacer = Pacer(Timetable(Demand(COSTS, 2, ""), 0), reply, 1, streamed=streamed, strict=strict)
            sent = 0
            for frame in itertools.count():
                reply.units += arrivals.count(frame)
                if frame == end_at:
                    reply.failure, reply.complete = failure, failure is None
                step = pacer.step(frame)
                sent = max(sent, min(step.units or 0, reply.units))
                seen.append((step.units is None, sent, step.failure))
                if step.final:
                    break
            cost = slip_bits(COSTS.timing, 2) if pacer.slip else ON_TIME_BITS
            found[tuple(seen)] = min(millibits(cost), found.get(tuple(seen), 10**9))
    return list(found.values())


@pytest.mark.parametrize("streamed", [True, False])
def test_a_budget_of_b_bits_admits_at_most_two_to_the_b_transcripts(streamed):
    costs = transcripts(streamed, strict=True)
    assert costs.count(millibits(ON_TIME_BITS)) == 1 < len(costs)
    assert sum(2 ** (-cost / 1000) for cost in costs) <= 1
    worst, slips = max(costs), len(costs) - 1

    @cache
    def histories(left):
        """Every sequence of replies up to the refusal; the worst case is reserved at admission."""
        return 1 if left < worst else histories(left - min(costs)) + slips * histories(left - worst)

    for bits in range(1, 41):
        for step in range(0, bits * 1000, min(costs) * 100):
            histories(bits * 1000 % (min(costs) * 100) + step)  # Keeps the recursion shallow.
        assert histories(bits * 1000) <= 2**bits
    assert histories(40_000) > 2**20


def test_the_leaky_twin_without_the_one_decision_breaks_krafts_inequality():
    assert sum(2 ** (-cost / 1000) for cost in transcripts(streamed=True, strict=False)) > 1


@pytest.mark.parametrize("tokens", [0, 1, 4])
def test_the_price_covers_every_position_under_windows(tokens):
    turns = (("", 9.0), ("a", 5.0))
    for start in range(28):
        timetable = Timetable(Demand(COSTS, tokens, "a"), start / 2, Calendar(turns, 0.5, 0))
        assert horizon(timetable, 1) + 1 <= slip_positions(COSTS.timing, tokens)


async def test_a_prober_on_tight_deadlines_is_cut_off_within_its_budget():
    rules = merged(PACED, timing={"first_token": "12ms", "per_prompt_kb": "0ms", "per_token": "5ms"})
    # The audit's set-up spends the first period's budget, and its trials the second's.
    metering = {"leakage_budget_bits": 400, "leakage_period": "1000s"}
    tenants = [tenant("victim", sensitive=True), tenant("prober", metering=metering)]
    async with world(policy(rules, tenants=tenants), main=SimApp(SimSettings(prefill=0.0002))) as w:
        (finding,) = (await audit_app(w.app, "batching", resolution=0.05, max_seconds=1500)).channels
        assert w.state("prober").replies["leakage_budget_exceeded"] > 0
    assert "rate limit" in finding.stopped
    assert 0 < max(level for _, level in finding.evidence) <= 400


@pytest.mark.parametrize(
    ("rules", "sensitive", "spent"), [(UNMASKED, True, 10_000), (UNMASKED, False, 0), ({}, True, 0), (PACED, True, 150)]
)
async def test_what_ten_queries_cost(rules, sensitive, spent):
    async with world(policy(rules, sensitive=sensitive)) as w:
        for _ in range(10):
            await w.send("prober", chat())
        account = w.account("prober", "leakage")
        assert account.limit - account.remaining == spent


@pytest.mark.parametrize(
    ("metering", "code"),
    [
        ({"per_tenant_query_quota": {"requests": 5, "per": "1m"}}, "quota_exceeded"),
        ({"rate_limit": {"requests": 5, "per": "1m"}}, "rate_limit_exceeded"),
        ({"leakage_budget_bits": 2.5, "bits_per_query": 0.5, "leakage_period": "1m"}, "leakage_budget_exceeded"),
    ],
)
async def test_a_burst_gets_exactly_the_limit_and_only_its_own_tenant_is_refused(metering, code):
    async with world(policy(merged(UNMASKED, metering=metering), sensitive=True)) as w:
        replies = await asyncio.gather(*(w.send("prober", chat()) for _ in range(50)))
        refused = [reply for reply in replies if reply.status == 429]
        assert (len(refused), len(w.received())) == (45, 5)
        assert (refused[0].json["error"]["code"], refused[0].headers["retry-after"]) == (code, "60")
        assert refused[0].headers["x-ratelimit-remaining-requests"]
        assert (await w.send("victim", chat())).status == 200
        await asyncio.sleep(60)
        assert (await w.send("prober", chat())).status == 200


async def test_tokens_are_reserved_then_settled_to_what_was_used():
    async with world(policy({"metering": {"per_tenant_query_quota": {"tokens": 1000}}})) as w:
        used = (await w.send("prober", chat(stream=False))).json["usage"]["total_tokens"]
        await w.send("prober", chat(stream=True))
        assert (await w.send("prober", chat(max_tokens=1000))).status == 429
        assert w.account("prober", "tokens").remaining == 1000 - 2 * used
        assert w.account("prober", "requests").remaining == 100_000 - 2
        await w.send("prober", chat(max_tokens=500), hang_up_after=0.1)
        await asyncio.sleep(1)
        assert w.account("prober", "tokens").remaining < 500


async def test_restarts_reloads_new_keys_and_a_clock_set_back_refill_nothing(tmp_path):
    def document(per, key="prober"):
        quota = {"per_tenant_query_quota": {"requests": 300, "per": per}}
        return policy({"metering": quota}, tenants=[tenant(key) | {"name": "prober"}])

    admitted = 0
    for epoch in (1.8e9, 1.8e9, 1.7e9):
        async with world(document("1d"), tmp_path, epoch) as w:
            admitted += sum([(await w.send("prober", chat())).status == 200 for _ in range(70)])
            await w.reload(document("1s", "rotated"))
            await asyncio.sleep(5)
            admitted += sum([(await w.send("rotated", chat())).status == 200 for _ in range(70)])
    assert admitted == 300


async def test_a_lowered_limit_takes_back_credit_in_hand():
    async with world(policy()) as w:
        await w.send("prober", chat())
        await w.reload(policy({"metering": {"per_tenant_query_quota": {"requests": 3}}}))
        assert [(await w.send("prober", chat())).status for _ in range(4)] == [200, 200, 429, 429]


@pytest.mark.parametrize(
    ("template", "tokens", "signals"), [("{fixed} {i}", 1, 1), ("{i} {fixed}", 1, 0), ("{fixed} {i}", 9, 0)]
)
async def test_the_probing_signal(template, tokens, signals):
    async with world(policy()) as w:
        for i in range(40):
            await w.send("prober", chat(template.format(fixed="the patient is called " * 5, i=i), max_tokens=tokens))
        assert w.state("prober").events["probing"] == signals


async def test_hanging_up_before_the_last_counts_saves_no_tokens():
    async with world(policy({"metering": {"per_tenant_query_quota": {"tokens": 2000}}})) as w:
        body = chat(max_tokens=900, stream=True)
        statuses = [(await w.send("prober", body, "/v1/messages", hang_up_after=1)).status for _ in range(3)]
    assert statuses == [200, 429, 429]


async def test_a_refused_request_drains_nothing_and_a_limit_can_come_back_up():
    def quota(tokens):
        return policy({"metering": {"per_tenant_query_quota": {"tokens": tokens}}})

    async with world(quota(10_000)) as w:
        await w.send("prober", chat(max_tokens=3000))
        for wanted in (20_000, 8000):
            assert (await w.send("prober", chat(max_tokens=wanted))).status == 429
        assert (await w.runtime.services.store.balances(["tokens:prober"]))[0].used < 3500
        for tokens, status in ((100, 429), (10_000, 200)):
            await w.reload(quota(tokens))
            assert (await w.send("prober", chat(max_tokens=5000))).status == status


async def test_a_request_that_waits_for_the_store_is_not_overtaken_into_a_deadlock(monkeypatch):
    draw = InlineStore.draw

    async def slow_draw(store, request):
        await asyncio.sleep(0.002)
        return await draw(store, request)

    monkeypatch.setattr(InlineStore, "draw", slow_draw)
    async with world(
        policy({"scheduling": {"lanes": 2}, "metering": {"per_tenant_query_quota": {"tokens": 10**5}}})
    ) as w:
        await w.send("prober", chat())
        bodies = [chat("word " * 600), chat(), chat()]
        replies = await asyncio.gather(*(w.send("prober", body, hang_up_after=60) for body in bodies))
    assert [reply.status for reply in replies] == [200] * 3
