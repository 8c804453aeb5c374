"""The accounts of this process. They outlive reloads."""

import asyncio
from collections.abc import Callable

from partywall.gateway.ledger.account import Account
from partywall.gateway.ledger.terms import Terms
from partywall.gateway.store.interface import Store

_BATCH = 64


class Ledger:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._accounts: dict[str, Account] = {}

    def account(self, terms: Terms) -> Account:
        if account := self._accounts.get(terms.name):
            account.set_terms(terms.limit, terms.period)
            return account
        return self._accounts.setdefault(terms.name, Account(self._store, *terms, self._clock))

    async def restore(self) -> None:
        current = {name: account.highest for name, account in self._accounts.items() if account.seconds_left}
        await self._store.restore(current)

    async def close(self) -> None:
        accounts = list(self._accounts.values())
        for start in range(0, len(accounts), _BATCH):
            await asyncio.gather(*(account.close() for account in accounts[start : start + _BATCH]))
