"""The accounts of this process. They outlive reloads."""

import asyncio
import contextlib
from collections.abc import Callable
from itertools import islice

from partywall.gateway.quota.account import Account
from partywall.gateway.quota.terms import Terms
from partywall.gateway.store.interface import Store, StoreError
from partywall.net.clock import next_multiple, sleep_until

_BATCH = 64
_REPORT_SECONDS, _LAST_REPORT_SECONDS = 0.5, 5.0


class Ledger:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._accounts: dict[str, Account] = {}
        self._changed: dict[str, Account] = {}

    def account(self, terms: Terms) -> Account:
        if account := self._accounts.get(terms.name):
            account.set_terms(terms.limit, terms.period)
        else:
            account = Account(self._store, terms.name, terms.limit, terms.period, self._clock, self._changed)
        account.refuses, self._accounts[terms.name] = terms.refuses, account
        return account

    async def keep_reporting(self) -> None:
        while True:
            await sleep_until(next_multiple(_REPORT_SECONDS, _REPORT_SECONDS / 4))
            # All accounts give back at once, so that the time of one tenant's refund does not depend on the others.
            for account in self._changed.values():
                account.give_back_surplus()
            await self._report_credit()

    async def _report_credit(self) -> None:
        """Report a batch of unused credit, longest unreported first, for `partywall budget` and other processes."""
        batch = [self._changed.pop(name) for name in list(islice(self._changed, _BATCH))]
        if batch:
            with contextlib.suppress(StoreError):
                await self._store.report_credit({account.name: account.unused for account in batch})

    async def restore(self) -> None:
        current = {name: account.highest for name, account in self._accounts.items() if account.seconds_left}
        await self._store.restore(current)

    async def close(self) -> None:
        accounts = list(self._accounts.values())
        for start in range(0, len(accounts), _BATCH):
            await asyncio.gather(*(account.close() for account in accounts[start : start + _BATCH]))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REPORT_SECONDS):
                while self._changed:
                    await self._report_credit()
