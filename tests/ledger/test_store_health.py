"""When the store counts as fit to meter with."""

import asyncio
import logging

import pytest

from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.quota.store_health import StoreHealth
from partywall.gateway.quota.terms import Terms
from partywall.gateway.store.interface import Heartbeat, StoreError
from partywall.net.clock import now
from tests.support.books import Books


class BeatingBooks(Books):
    ahead = 0

    async def heartbeat(self, fingerprint):
        if self.down:
            raise StoreError("down")
        return Heartbeat(now() + self.ahead, data_lost=not self.balances)


async def used_store():
    books = BeatingBooks()
    ledger = Ledger(books, now)
    await ledger.account(Terms("a", 1000, 60)).take(500)
    return books, StoreHealth(books, ledger, now, "fingerprint", skew=1)


async def test_a_wiped_store_gets_its_accounts_back_before_it_counts_as_healthy():
    books, health = await used_store()
    books.balances.clear()
    await health.check()
    assert (health.healthy, books.balances["a"].used) == (True, 510)


@pytest.mark.parametrize("ahead", [-2, 2])
async def test_a_replica_with_a_wrong_clock_restores_but_does_not_serve(ahead):
    books, health = await used_store()
    books.balances, books.ahead = {}, ahead
    with pytest.raises(StoreError, match="this clock"):
        await health.check()
    assert (health.healthy, books.balances["a"].used) == (False, 510)


async def test_an_outage_and_its_end_are_each_logged_once(caplog):
    caplog.set_level(logging.INFO, "partywall")
    books, health = await used_store()
    await health.check()
    watching = asyncio.create_task(health.watch())
    for books.down in (True, False):
        await asyncio.sleep(5)
        assert health.healthy != books.down
    watching.cancel()
    assert caplog.messages == ["store_unavailable", "store_recovered"]
