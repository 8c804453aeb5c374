"""What one share's credit buys in a step, and how far the shares together can put the engine behind."""

import random
from itertools import product

import pytest

from partywall.controls.shares.core.clock import Income
from partywall.controls.shares.core.credit import NOTHING, Credit, Grant, Tariff, Wants
from partywall.controls.shares.core.phases import Phases
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.controls.shares.core.table import POOL, Share, Table
from tests.support.dispatching import COST, NOON, SHARES, TICK, add, dispatcher_with, step, time_of

MIXED = COST._replace(chunk_floor=15.0)
BENT = COST._replace(floor=0, chunk=2.0, curve=((0, 2.0), (8, 4.0), (64, 12.0), (512, 16.0), (544, 22.0)))
ROOMY = Grant(10**6, 10**4)
each_mode = pytest.mark.parametrize("joined", [False, True], ids=["apart", "together"])


def first_grant(wants, joined, most=ROOMY):
    table = Table(0, COST, {"b": Share(0.2)}, joined=joined)
    tariff = Tariff.of(table, "b", Work())
    return Credit("b", Phases(table)).grant(Income(NOON, TICK), tariff, Wants(wants), most)


@each_mode
def test_a_grant_never_exceeds_the_capacity_or_what_is_wanted(joined):
    rng = random.Random(1)
    for _ in range(2000):
        most = Grant(rng.randint(16, 400), rng.randint(1, 50))
        wants = [(int(2 ** rng.uniform(0, 10)), int(2 ** rng.uniform(0, 15)), 1) for _ in range(rng.randint(1, 60))]
        grant = first_grant(wants, joined, most)
        assert 1 <= grant.sequences <= most.sequences
        assert grant.tokens <= min(most.tokens, sum(wanted for wanted, _, _ in wants[: grant.sequences]))


@each_mode
@pytest.mark.parametrize("before", [0, 100, 1000, 10_000])
@pytest.mark.parametrize("most", [ROOMY, Grant(1000, 5), Grant(20, 1000)])
def test_alike_requests_buy_together_what_they_would_one_by_one(most, before, joined):
    assert first_grant([(1, before, 500)], joined, most) == first_grant([(1, before, 1)] * 500, joined, most)


@each_mode
def test_nobody_is_served_behind_a_prompt_that_was_cut_short(joined):
    assert first_grant([(10**5, 0, 1), (1, 0, 1)], joined).sequences == 1


def test_a_share_pays_for_a_whole_pass_of_its_own_and_for_the_difference_in_a_joined_one():
    decode, pool = work_of([(1, 1000)]), work_of([(1, 1000)] * 8)
    assert Tariff(MIXED).price(decode) == MIXED.of(decode)
    assert Tariff(MIXED, pool).price(decode) == pytest.approx(MIXED.of(work_of([(1, 1000)] * 9)) - MIXED.of(pool))


def test_a_chunk_that_takes_a_joined_pass_off_its_graph_pays_for_that():
    chunk, decodes, reading = work_of([(8, 0)]), work_of([(1, 1000)] * 8), work_of([(100, 0)])
    assert Tariff(MIXED, decodes).price(chunk) == pytest.approx(15 - MIXED.of(decodes))
    assert Tariff(MIXED, reading).price(chunk) < 0.1


def test_credit_that_is_not_spent_is_lost():
    table = Table(0, COST, SHARES)
    tariff, wants = Tariff(COST), Wants([(10**5, 0, 1)])

    def passes_after(idle):
        credit, passes = Credit("a", Phases(table)), 0
        credit.spend(Income(NOON, TICK), 0.0)
        for number in range(50):
            income = Income(NOON + (idle + number) * TICK, TICK)
            if (grant := credit.grant(income, tariff, wants, ROOMY)) != NOTHING:
                credit.spend(income, tariff.price(work_of([(grant.tokens, 0)])))
                passes += 1
        return passes

    assert 5 < passes_after(10**6) <= passes_after(10) + 1


@pytest.mark.parametrize("count", [1, 3, 5, 16, 40])
@each_mode
def test_the_shares_earnings_add_up_to_the_time_that_was_shared_out(count, joined):
    rng = random.Random(count)
    phases = Phases(Table(0, COST, {str(n): Share(rng.uniform(0.002, 0.02)) for n in range(count)}, joined=joined))
    for time in (rng.randrange(10**9) for _ in range(100)):
        assert sum(phases.owned_ms(name, time) for name in phases.parts) == pytest.approx(time / 1000)
    for name, part in phases.parts.items():
        assert phases.owned_ms(name, 10**11) == pytest.approx(part * 10**8, rel=1e-3)


def greatest_lag(table, busy, prompt, output, steps=300):
    """In milliseconds, with the part of the clock's time that the engine used."""
    dispatcher, rng, lag, worst, used = dispatcher_with(table=table), random.Random(1), 0.0, 0.0, 0.0
    for number, share in product(range(300 // len(busy)), busy):
        add(dispatcher, f"{share}/{number}", share, rng.randint(1, min(prompt, 3000) if share else prompt), output)
    clock, start = dispatcher.clock, dispatcher.clock.end
    for _ in range(steps):
        taken = time_of(step(dispatcher)[0], table.cost)
        lag, used = max(0.0, lag + taken - (clock.end - clock.began) / 1000), used + taken
        worst = max(worst, lag)
    return worst, 1000 * used / (clock.end - start)


@each_mode
@pytest.mark.parametrize("tick", [0, 2 * TICK], ids=["following", "fixed"])
@pytest.mark.parametrize("cost", [COST, MIXED, BENT], ids=["straight", "mixed", "bent"])
@pytest.mark.parametrize("count", [2, 16])
@pytest.mark.parametrize("has_pool", [True, False])
@pytest.mark.parametrize(("prompt", "output"), [(20_000, 5), (50, 3000), (3000, 300)])
def test_full_shares_never_put_the_engine_further_behind_than_the_lead(
    joined, tick, cost, count, has_pool, prompt, output
):
    shares = {str(number): Share(0.03 + 0.02 * (number % 2)) for number in range(count)}
    table = Table(tick, cost, shares, joined=joined)
    lag, used = greatest_lag(table, [*shares, *[POOL] * has_pool], prompt, output)
    assert lag <= table.lead / 1000 + 0.1 and table.lead < 80_000
    assert used > 0.7 or prompt == 50 or (tick and not has_pool) or joined


def test_the_leaky_twin_with_no_phases_falls_behind_by_a_pass_for_each_share(monkeypatch):
    table = Table(0, COST, {str(number): Share(0.04) for number in range(16)})
    lead = table.lead
    monkeypatch.setattr("partywall.controls.shares.core.constants.MOST_PASSES_BEHIND", 16)
    assert greatest_lag(table, list(table.shares), 3000, 5)[0] > 3 * lead / 1000


@pytest.mark.parametrize("count", [3, 32])
def test_prompts_as_long_as_a_share_holds_keep_moving_within_the_lead(count):
    table = Table(0, MIXED, {str(number): Share(0.02) for number in range(count)}, context=250_000)
    credits, tariff, span = [Credit(name, Phases(table)) for name in table.shares], Tariff(MIXED), table.span(Work())
    lag, chunks = 0.0, []
    for number in range(1, 500):
        income = Income(number * span, span)
        for credit in credits:
            if tokens := credit.grant(income, tariff, Wants([(10**5, table.context, 1)]), ROOMY).tokens:
                credit.spend(income, price := tariff.price(work_of([(tokens, table.context)])))
                lag += 1000 * price
                chunks.append(tokens)
        lag = max(0.0, lag - span)
        assert lag <= table.lead + 100
    assert min(chunks) > 40


def test_the_lead_does_not_follow_which_terms_a_fit_chose_for_one_cost():
    bent = COST._replace(base=6.9, floor=0, chunk=8.1, curve=((0, 0.0), (794, 0.0)))
    assert bent.of(work_of([(2000, 0)])) == pytest.approx(MIXED.of(work_of([(2000, 0)])), rel=0.01)
    assert Table(0, bent, SHARES).lead == pytest.approx(Table(0, MIXED, SHARES).lead, rel=0.01)
