"""Admit and charge: the worst case is reserved before a request starts, and settled however it ends."""

import asyncio
import math
from collections.abc import Callable

from partywall.gateway.metering.accounts import Terms, tenant_accounts
from partywall.gateway.metering.purse import Exhausted, Purse, Receipt
from partywall.gateway.metering.store import Store
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import TenantPlan

_SPENT = {
    "rate": ("rate_limit_exceeded", "rate limit"),
    "requests": ("quota_exceeded", "request quota"),
    "tokens": ("quota_exceeded", "token quota"),
    "leakage": ("leakage_budget_exceeded", "leakage budget"),
}
_BATCH = 64


class Bank:
    """The purses of this process. They outlive reloads."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._purses: dict[str, Purse] = {}

    def purse(self, terms: Terms) -> Purse:
        if purse := self._purses.get(terms.account):
            purse.set_terms(terms.limit, terms.period)
            return purse
        return self._purses.setdefault(terms.account, Purse(self._store, *terms, self._clock))

    async def restore(self) -> None:
        for purse in list(self._purses.values()):
            await purse.restore()

    async def close(self) -> None:
        purses = list(self._purses.values())
        for start in range(0, len(purses), _BATCH):
            await asyncio.gather(*(purse.close() for purse in purses[start : start + _BATCH]))


class Meter:
    """One tenant's accounts."""

    def __init__(self, bank: Bank, tenant: TenantPlan) -> None:
        self.purses = {kind: bank.purse(terms) for kind, terms in tenant_accounts(tenant).items()}

    async def admit(self, tokens: int, millibits: int) -> dict[str, Receipt]:
        """Charges every account or none."""
        amounts = {"rate": 1, "requests": 1, "tokens": tokens, "leakage": millibits}
        receipts: dict[str, Receipt] = {}
        try:
            for kind, purse in self.purses.items():
                if amounts[kind]:
                    receipts[kind] = await purse.take(amounts[kind])
        except BaseException as error:
            for paid in receipts:
                self.settle(receipts, paid, 0)
            if isinstance(error, Exhausted):
                raise self._refusal(kind, amounts[kind]) from None
            raise
        return receipts

    def settle(self, receipts: dict[str, Receipt], kind: str, actual: int) -> None:
        if receipt := receipts.get(kind):
            self.purses[kind].refund(receipt, receipt.amount - actual)

    def headers(self) -> dict[str, str]:
        """From this tenant's own state alone. Of two limits on requests, the nearer one."""
        headers: dict[str, str] = {}
        rate, quota = self.purses.get("rate"), self.purses.get("requests")
        requests = rate if rate and not (quota and quota.remaining < rate.remaining) else quota
        for unit, purse in (("requests", requests), ("tokens", self.purses.get("tokens"))):
            if purse:
                headers[f"x-ratelimit-limit-{unit}"] = str(purse.limit)
                headers[f"x-ratelimit-remaining-{unit}"] = str(purse.remaining)
                headers[f"x-ratelimit-reset-{unit}"] = f"{math.ceil(purse.seconds_left)}s"
        return headers

    def _refusal(self, kind: str, amount: int) -> Refusal:
        purse, (code, what) = self.purses[kind], _SPENT[kind]
        problem = "is smaller than this request's worst case" if amount > purse.limit else "is spent"
        headers = self.headers() | {"retry-after": str(max(1, math.ceil(purse.seconds_left)))}
        return Refusal(429, code, f"this tenant's {what} {problem}", headers=headers)
