"""Admit and charge: the worst case is reserved before a request starts, and settled however it ends."""

import asyncio
import math
from collections.abc import Callable

from partywall.gateway.job import Job
from partywall.gateway.metering.accounts import Terms, tenant_accounts
from partywall.gateway.metering.purse import Exhausted, Purse, Receipt
from partywall.gateway.metering.store import Store
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import Charge, TenantPlan
from partywall.policy.prices import ON_TIME_BITS, millibits, slip_bits
from partywall.wire.dialect import Usage

_SPENT = {
    "rate": ("rate_limit_exceeded", "rate limit"),
    "requests": ("quota_exceeded", "request quota"),
    "tokens": ("quota_exceeded", "token quota"),
    "leakage": ("leakage_budget_exceeded", "leakage budget"),
}
_ON_REQUESTS, _ON_TOKENS = (
    [f"x-ratelimit-{figure}-{unit}" for figure in ("limit", "remaining", "reset")] for unit in ("requests", "tokens")
)
_BATCH = 64
_TEMPLATE_TOKENS = 64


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


class Bill:
    """What one request has reserved. Whatever is not shown to have cost less is kept."""

    __slots__ = ("_charge", "_purses", "_tokens", "on_time", "receipts", "started")

    def __init__(self, purses: dict[str, Purse], charge: Charge) -> None:
        self._purses, self._charge = purses, charge
        self.receipts: dict[str, Receipt] = {}
        self.started = self.on_time = False
        self._tokens: int | None = None

    def note_ending(self, usage: Usage | None, refusal: Refusal | None) -> None:
        # The counts of a reply that broke off are only those of its beginning.
        if refusal is None and usage:
            self._tokens = usage.prompt + usage.output
        elif refusal and refusal.code == "engine_rejected":
            self._tokens = 0

    def settle(self, reached_engine: bool) -> None:
        if not (self.started and reached_engine):
            self._tokens = 0
        if self._tokens is not None:
            self.correct("tokens", self._tokens)
        if not self.started:
            self.correct("leakage", 0)
        elif self.on_time and self._charge == "slips":
            self.correct("leakage", millibits(ON_TIME_BITS))

    def correct(self, kind: str, actual: int) -> None:
        if receipt := self.receipts.get(kind):
            self._purses[kind].refund(receipt, receipt.amount - actual)


class Meter:
    """One tenant's accounts."""

    __slots__ = ("_declared", "purses")

    def __init__(self, bank: Bank, tenant: TenantPlan) -> None:
        self._declared = millibits(tenant.bits_per_query)
        self.purses = {kind: bank.purse(terms) for kind, terms in tenant_accounts(tenant).items()}

    async def admit(self, job: Job, charge: Charge) -> Bill:
        """Reserves the worst case in every account, or in none."""
        demand, bill = job.demand, Bill(self.purses, charge)
        # A token is at least a byte.
        tokens = demand.costs.size + _TEMPLATE_TOKENS + demand.tokens * job.request.get("n", 1)
        leakage = self._declared if charge == "declared" else 0
        if charge == "slips":
            leakage = millibits(slip_bits(demand.costs.timing, demand.tokens))
        amounts = {"rate": 1, "requests": 1, "tokens": tokens, "leakage": leakage}
        try:
            for kind, purse in self.purses.items():
                if amounts[kind]:
                    bill.receipts[kind] = await purse.take(amounts[kind])
        except BaseException as error:
            for paid in bill.receipts:
                bill.correct(paid, 0)
            if isinstance(error, Exhausted):
                raise self._refusal(kind, amounts[kind]) from None
            raise
        return bill

    def headers(self) -> dict[str, str]:
        """From this tenant's own state alone. Of two limits on requests, the nearer one."""
        headers: dict[str, str] = {}
        rate, quota = self.purses.get("rate"), self.purses.get("requests")
        requests = rate if rate and not (quota and quota.remaining < rate.remaining) else quota
        for (limit, remaining, reset), purse in ((_ON_REQUESTS, requests), (_ON_TOKENS, self.purses.get("tokens"))):
            if purse:
                headers[limit], headers[remaining] = str(purse.limit), str(purse.remaining)
                headers[reset] = f"{math.ceil(purse.seconds_left)}s"
        return headers

    def _refusal(self, kind: str, amount: int) -> Refusal:
        purse, (code, what) = self.purses[kind], _SPENT[kind]
        problem = "is smaller than this request's worst case" if amount > purse.limit else "is spent"
        headers = self.headers() | {"retry-after": str(max(1, math.ceil(purse.seconds_left)))}
        return Refusal(429, code, f"this tenant's {what} {problem}", headers=headers)
