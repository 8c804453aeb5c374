"""What is reserved, and what is owed."""

import asyncio

import pytest

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.core.prices import millibits
from partywall.controls.pacing.core.prices import slip_bits
from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.quota.meter import Meter
from partywall.gateway.quota.settlement import Outcome, owed
from partywall.gateway.refusal import Refusal, abandoned, unreachable
from partywall.net.clock import now
from partywall.wire.dialect import Usage
from tests.support.books import Books
from tests.support.world import PACED, merged, plan_of, policy

USAGE = Usage(10, 5, 8)


@pytest.mark.parametrize(
    ("outcome", "charge", "expected"),
    [
        (Outcome(False), "declared", {"tokens": 0, "leakage": 0}),
        (Outcome(True), "slips", {"tokens": 0}),
        (Outcome(True, True), "slips", {}),
        (Outcome(True, True, refusal=unreachable()), "slips", {"tokens": 0}),
        (Outcome(True, True, USAGE, abandoned()), "slips", {}),
        (Outcome(True, True, USAGE), "slips", {"tokens": 15}),
        (Outcome(True, True, USAGE, on_time=True), "slips", {"tokens": 15, "leakage": 15}),
        (Outcome(True, True, USAGE, on_time=True), "declared", {"tokens": 15}),
    ],
)
def test_only_what_is_shown_to_cost_less_is_refunded(outcome, charge, expected):
    assert owed(outcome, charge) == expected


def metered(books=None, **sections):
    rules = merged(PACED, metering={"per_tenant_query_quota": {"tokens": 1000}}, **sections)
    plan, ledger = plan_of(policy(rules, sensitive=True)).tenants["prober"], Ledger(books or Books(), now)
    return Meter(ledger, plan), Demand(Costs(plan.rules.timing, 100), 20, ""), ledger


def spent(meter):
    return [meter.accounts[kind].limit - meter.accounts[kind].remaining for kind in ("requests", "tokens", "leakage")]


async def test_the_worst_case_is_reserved_and_then_settled():
    meter, demand, _ = metered()
    reservation = await meter.reserve(demand, 3, "slips", now(), slip_bits(demand.costs.timing, 20))
    assert spent(meter) == [1, 100 + 64 + 3 * 20, millibits(slip_bits(demand.costs.timing, 20))]
    reservation.settle(Outcome(True, True, USAGE, on_time=True))
    assert spent(meter) == [1, 15, 15]


async def test_a_refused_or_cancelled_reservation_keeps_nothing():
    meter, demand, _ = metered()
    with pytest.raises(Refusal, match="token quota"):
        await meter.reserve(demand, 100, "slips", now(), slip_bits(demand.costs.timing, 20))
    assert spent(meter) == [0, 0, 0]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(meter.reserve(demand, 1, "slips", now(), slip_bits(demand.costs.timing, 20)), 0.0005)
    assert spent(meter) == [0, 0, 0]


@pytest.mark.parametrize(("scope", "figures"), [("per_tenant", 3), ("per_user", 1)])
def test_users_who_share_no_cache_see_only_the_limits(scope, figures):
    meter, _, _ = metered(caching={"kv_cache_scope": scope})
    assert len(meter.headers(0)) == 2 * figures


async def test_a_store_that_forgot_is_told_what_was_spent():
    meter, demand, ledger = metered(books := Books())
    await meter.reserve(demand, 1, "slips", now(), slip_bits(demand.costs.timing, 20))
    books.balances.clear()
    await ledger.restore()
    assert books.balances["tokens:prober"].used >= 184
