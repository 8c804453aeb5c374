"""Admit and charge: the worst case is reserved before a request starts, and settled however it ends."""

import asyncio
import math
from collections.abc import Callable

from partywall.gateway.engine.ticket import Job
from partywall.gateway.ledger.account import Account, Exhausted, Receipt
from partywall.gateway.ledger.terms import Terms, tenant_accounts
from partywall.gateway.refusal import Refusal
from partywall.gateway.store.interface import Store
from partywall.isolation.prices import ON_TIME_BITS, millibits, slip_bits
from partywall.policy.plan import Charge, TenantPlan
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


class Ledger:
    """The accounts of this process. They outlive reloads."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._accounts: dict[str, Account] = {}

    def account(self, terms: Terms) -> Account:
        if account := self._accounts.get(terms.name):
            account.set_terms(terms.limit, terms.period)
            return account
        return self._accounts.setdefault(terms.name, Account(self._store, *terms, self._clock))

    async def restore(self) -> None:
        for account in list(self._accounts.values()):
            await account.restore()

    async def close(self) -> None:
        accounts = list(self._accounts.values())
        for start in range(0, len(accounts), _BATCH):
            await asyncio.gather(*(account.close() for account in accounts[start : start + _BATCH]))


class Reservation:
    """What one request has reserved. Whatever is not shown to have cost less is kept."""

    __slots__ = ("_accounts", "_charge", "_tokens", "on_time", "receipts", "started")

    def __init__(self, accounts: dict[str, Account], charge: Charge) -> None:
        self._accounts, self._charge = accounts, charge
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
            self._accounts[kind].refund(receipt, receipt.amount - actual)


class Meter:
    """One tenant's accounts."""

    __slots__ = ("_declared", "accounts")

    def __init__(self, ledger: Ledger, tenant: TenantPlan) -> None:
        self._declared = millibits(tenant.bits_per_query)
        self.accounts = {kind: ledger.account(terms) for kind, terms in tenant_accounts(tenant).items()}

    async def admit(self, job: Job, charge: Charge) -> Reservation:
        """Reserves the worst case in every account, or in none."""
        demand, reservation = job.demand, Reservation(self.accounts, charge)
        # A token is at least a byte.
        tokens = demand.costs.size + _TEMPLATE_TOKENS + demand.tokens * job.request.get("n", 1)
        leakage = self._declared if charge == "declared" else 0
        if charge == "slips":
            leakage = millibits(slip_bits(demand.costs.timing, demand.tokens))
        amounts = {"rate": 1, "requests": 1, "tokens": tokens, "leakage": leakage}
        try:
            for kind, account in self.accounts.items():
                if amounts[kind]:
                    reservation.receipts[kind] = await account.take(amounts[kind])
        except BaseException as error:
            for paid in reservation.receipts:
                reservation.correct(paid, 0)
            if isinstance(error, Exhausted):
                raise self._refusal(kind, amounts[kind]) from None
            raise
        return reservation

    def headers(self) -> dict[str, str]:
        """From this tenant's own state alone. Of two limits on requests, the nearer one."""
        headers: dict[str, str] = {}
        rate, quota = self.accounts.get("rate"), self.accounts.get("requests")
        requests = rate if rate and not (quota and quota.remaining < rate.remaining) else quota
        for (limit, remaining, reset), account in ((_ON_REQUESTS, requests), (_ON_TOKENS, self.accounts.get("tokens"))):
            if account:
                headers[limit], headers[remaining] = str(account.limit), str(account.remaining)
                headers[reset] = f"{math.ceil(account.seconds_left)}s"
        return headers

    def _refusal(self, kind: str, amount: int) -> Refusal:
        account, (code, what) = self.accounts[kind], _SPENT[kind]
        problem = "is smaller than this request's worst case" if amount > account.limit else "is spent"
        headers = self.headers() | {"retry-after": str(max(1, math.ceil(account.seconds_left)))}
        return Refusal(429, code, f"this tenant's {what} {problem}", headers=headers)
