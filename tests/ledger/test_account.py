"""The credit that one process draws ahead from the store."""

import asyncio

import pytest

from partywall.gateway.quota.account import Account, Exhausted
from partywall.gateway.store.interface import Balance, StoreError
from partywall.net.clock import now
from tests.support.books import Books


async def test_nothing_is_spent_before_the_store_has_it_and_replicas_share_one_limit():
    books, taken = Books(), 0
    accounts = [Account(books, "a", 300, 60, now) for _ in range(2)]
    for account in accounts * 200:
        try:
            taken += (await account.take(1)).amount
        except Exhausted:
            continue
        assert books.balances["a"].used >= taken
    assert taken == 300


async def test_neither_credit_nor_a_refund_crosses_into_the_next_period():
    account = Account(Books(), "a", 1000, 60, now)
    receipt = await account.take(500)
    await asyncio.sleep(61)
    assert not account.is_current(receipt)
    await account.take(1000)
    account.refund(receipt, 500)
    with pytest.raises(Exhausted):
        await account.take(1)


async def test_credit_left_from_one_period_is_not_spent_in_the_next():
    account = Account(Books(), "a", 1000, 60, now)
    account.refund(await account.take(500), 500)
    await asyncio.sleep(61)
    await account.take(1000)
    with pytest.raises(Exhausted):
        await account.take(1)


async def test_credit_is_drawn_ahead_so_that_a_steady_tenant_never_waits_for_the_store():
    account = Account(Books(), "a", 1000, 60, now)
    await account.take(1)
    for _ in range(50):
        await asyncio.sleep(0.01)
        before = now()
        await account.take(1)
        assert now() == before


async def test_a_limit_under_a_hundred_is_drawn_ahead_too():
    books = Books()
    await Account(books, "a", 10, 60, now).take(1)
    assert books.balances["a"].used == 2


async def test_closing_gives_back_a_draw_that_was_on_its_way():
    books = Books()
    account = Account(books, "a", 1000, 60, now)
    await account.take(1)
    await account.take(6)
    await account.close()
    await asyncio.sleep(1)
    assert books.balances["a"].used == 7


async def test_a_store_that_is_down_is_asked_once_and_admits_nothing():
    books = Books()
    books.down = True
    with pytest.raises(StoreError, match="down"):
        await asyncio.wait_for(Account(books, "a", 1000, 60, now).take(1), 1)
    assert books.draws == 1


@pytest.mark.parametrize("others_used", [0, 200])
async def test_a_limit_lowered_while_the_store_answers_holds_for_that_draw(others_used):
    books = Books()
    books.balances["a"] = Balance(others_used, now() + 60)
    account = Account(books, "a", 1000, 60, now)
    taking = asyncio.create_task(account.take(500))
    await asyncio.sleep(0.0005)
    account.set_terms(100, 60)
    with pytest.raises(Exhausted):
        await taking
    assert books.balances["a"].used == max(100, others_used)


async def test_a_limit_lowered_below_what_was_used_leaves_nothing_and_no_debt():
    account = Account(Books(), "a", 1000, 60, now)
    await account.take(500)
    account.set_terms(100, 60)
    assert (account.remaining, account.unused.used) == (0, 0)


async def test_a_lowered_limit_adds_no_credit():
    account = Account(Books(), "a", 1000, 60, now)
    await account.take(1)
    in_hand = account.unused.used
    account.set_terms(900, 60)
    assert account.unused.used == in_hand


async def test_the_highest_balance_outlasts_a_store_that_forgets():
    books = Books()
    account = Account(books, "a", 1000, 60, now)
    await account.take(100)
    await account.take(400)
    assert account.highest.used == 510
    books.balances["a"] = Balance(0, account.highest.ends_at)
    await account.take(50)
    assert account.highest.used == 510


async def test_a_refusal_spares_the_store_but_ends_with_its_period():
    books = Books()
    account = Account(books, "a", 10, 60, now)
    await account.take(10)
    await asyncio.sleep(59.9)
    for _ in range(5):
        with pytest.raises(Exhausted):
            await account.take(1)
    assert books.draws == 2
    await asyncio.sleep(0.2)
    assert (await account.take(1)).amount == 1
