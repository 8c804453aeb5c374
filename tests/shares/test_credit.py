"""What one share's credit buys in a step."""

import random

import pytest

from partywall.controls.shares.core.clock import DEPTH_TICKS, Income
from partywall.controls.shares.core.credit import NO_LOAN, Credit, Loan
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.controls.shares.core.table import Capacity, Table
from tests.support.dispatching import COST, NOON, SHARES, TICK

TABLE = Table(TICK, COST, True, SHARES)
ROOMY = Capacity(10**6, 10**4, 10**6)


def at(time):
    return Income(time, DEPTH_TICKS * TICK, COST.token)


def full_credit(capacity=ROOMY, table=TABLE):
    credit = Credit()
    credit.set_terms(table, "b", capacity)
    return credit


def test_a_budget_never_exceeds_the_capacity_or_what_is_wanted():
    rng = random.Random(1)
    for _ in range(2000):
        capacity = Capacity(1000, rng.randint(1, 50), rng.randint(16, 400))
        wants = [(int(2 ** rng.uniform(0, 10)), int(2 ** rng.uniform(0, 15)), 1) for _ in range(rng.randint(1, 60))]
        grant = full_credit(capacity).grant(at(NOON), wants, NO_LOAN)
        assert 1 <= grant.sequences <= capacity.sequences
        assert grant.tokens <= min(capacity.tokens, sum(wanted for wanted, _, _ in wants[: grant.sequences]))


@pytest.mark.parametrize("before", [0, 100, 1000, 10_000])
@pytest.mark.parametrize("capacity", [ROOMY, Capacity(1000, 5, 1000), Capacity(1000, 1000, 20)])
def test_alike_requests_buy_together_what_they_would_one_by_one(capacity, before):
    credit = full_credit(capacity)
    assert credit.grant(at(NOON), [(1, before, 500)], NO_LOAN) == credit.grant(
        at(NOON), [(1, before, 1)] * 500, NO_LOAN
    )


@pytest.mark.parametrize("before", [0, 5000, 20_000])
def test_a_chunk_of_a_long_prompt_is_paid_for_with_its_attention(before):
    total, beside = (DEPTH_TICKS * TICK / 1000 * rate for rate in TABLE.rates("b"))
    work = work_of([(full_credit().grant(at(NOON), [(10**5, before, 1)], NO_LOAN).tokens, before)])
    assert COST.token * work.tokens + COST.beside_weights(work) <= total
    assert COST.beside_weights(work) <= beside


def test_nobody_is_served_behind_a_prompt_that_was_cut_short():
    assert full_credit().grant(at(NOON), [(10**5, 0, 1), (1, 0, 1)], NO_LOAN).sequences == 1


@pytest.mark.parametrize("want", [(10**5, 0, 1), (1, 10_000, 500)])
def test_a_loan_that_is_not_used_is_lost(want):
    def budget_after(loan):
        credit = full_credit()
        credit.spend(at(NOON - TICK), work_of([(1, 80_000), (200, 0)]), NO_LOAN)
        credit.spend(at(NOON), Work(), loan)
        return credit.grant(at(NOON + TICK), [want], NO_LOAN)

    assert budget_after(Loan(1000, 1000, 1000)) == budget_after(NO_LOAN)


def test_a_debt_is_not_lent():
    credit, work = full_credit(), work_of([(1000, 100_000)])
    credit.spend(at(NOON), work, NO_LOAN)
    assert credit.unused(at(NOON), work)[:2] == (0, 0)


def test_free_tokens_pay_for_no_context():
    def grant_after(loan):
        credit = full_credit(table=TABLE._replace(tick=0))
        credit.spend(at(NOON), work_of([(1, 50_000)]), loan)
        return credit.grant(at(NOON + TICK), [(10**5, 0, 1)], NO_LOAN)

    assert grant_after(Loan(free=1000)).tokens <= grant_after(NO_LOAN).tokens + 1
