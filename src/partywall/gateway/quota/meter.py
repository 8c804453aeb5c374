"""Admit and charge: the worst case is reserved before a request starts, and settled however it ends."""

from partywall.controls.core.demand import Demand
from partywall.controls.core.prices import millibits
from partywall.gateway.quota.account import Account, Exhausted, Receipt
from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.quota.settlement import Outcome, owed
from partywall.gateway.quota.terms import tenant_accounts
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import Charge, TenantPlan

_SPENT = {
    "rate": ("rate_limit_exceeded", "rate limit"),
    "requests": ("quota_exceeded", "request quota"),
    "tokens": ("quota_exceeded", "token quota"),
    "leakage": ("leakage_budget_exceeded", "leakage budget"),
}
_ON_REQUESTS, _ON_TOKENS = (
    [f"x-ratelimit-{figure}-{unit}" for figure in ("limit", "remaining", "reset")] for unit in ("requests", "tokens")
)
_TEMPLATE_TOKENS = 64


class Reservation:
    __slots__ = ("_accounts", "_charge", "receipts")

    def __init__(self, accounts: dict[str, Account], charge: Charge) -> None:
        self._accounts, self._charge = accounts, charge
        self.receipts: dict[str, Receipt] = {}

    def settle(self, outcome: Outcome) -> None:
        if self._charge == "slips" and (receipt := self.receipts.get("leakage")):
            self._accounts["leakage"].reserve(-receipt.amount)
        for kind, amount in owed(outcome, self._charge).items():
            if receipt := self.receipts.get(kind):
                self._accounts[kind].refund(receipt, receipt.amount - amount)

    def cancel(self) -> None:
        for kind, receipt in self.receipts.items():
            self._accounts[kind].refund(receipt, receipt.amount)


class Meter:
    """A meter holds one tenant's accounts."""

    __slots__ = ("_declared", "_has_users", "accounts")

    def __init__(self, ledger: Ledger, tenant: TenantPlan) -> None:
        self._declared = millibits(tenant.bits_per_query)
        self._has_users = tenant.rules.caching.kv_cache_scope == "per_user"
        self.accounts = {kind: ledger.account(terms) for kind, terms in tenant_accounts(tenant).items()}

    async def reserve(
        self, demand: Demand, choices: int, charge: Charge, arrived: float, slip: float, may_wait: bool = True
    ) -> Reservation:
        """Reserves the worst case in every account, or in none. `arrived` is a time of day, and `slip` is in bits."""
        reservation = Reservation(self.accounts, charge)
        # A token is at least a byte.
        tokens = demand.costs.size + _TEMPLATE_TOKENS + demand.tokens * choices
        leakage = self._declared if charge == "declared" else millibits(slip) if charge == "slips" else 0
        amounts = {"rate": 1, "requests": 1, "tokens": tokens, "leakage": leakage}
        try:
            for kind, account in self.accounts.items():
                if kind == "leakage" and charge == "slips":
                    reservation.receipts[kind] = await (account.wait_for if may_wait else account.take)(amounts[kind])
                    account.reserve(amounts[kind])
                elif amounts[kind]:
                    reservation.receipts[kind] = await account.take(amounts[kind])
        except BaseException as error:
            reservation.cancel()
            if isinstance(error, Exhausted):
                raise self._refusal(kind, amounts[kind], arrived) from None
            raise
        return reservation

    @property
    def waited_until(self) -> float:
        return self.accounts["leakage"].waited_until if "leakage" in self.accounts else 0.0

    def headers(self, arrived: float) -> dict[str, str]:
        """Build rate-limit headers from this tenant's state alone. Of two limits on requests, they show the nearer."""
        headers: dict[str, str] = {}
        rate, quota = self.accounts.get("rate"), self.accounts.get("requests")
        # Users who must not share a cache must not see each other's usage in these headers either.
        shown = not self._has_users
        quota_is_nearer = shown and rate and quota and quota.remaining < rate.remaining
        requests = rate if rate and not quota_is_nearer else quota
        for (limit, remaining, reset), account in ((_ON_REQUESTS, requests), (_ON_TOKENS, self.accounts.get("tokens"))):
            if account:
                headers[limit] = str(account.limit)
            if account and shown:
                headers[remaining] = str(account.remaining)
                headers[reset] = f"{account.whole_seconds_left(arrived)}s"
        return headers

    def _refusal(self, kind: str, amount: int, arrived: float) -> Refusal:
        account, (code, what) = self.accounts[kind], _SPENT[kind]
        problem = "is smaller than this request's worst case" if amount > account.limit else "is spent"
        headers = self.headers(arrived) | {"retry-after": str(max(1, account.whole_seconds_left(arrived)))}
        return Refusal(429, code, f"this tenant's {what} {problem}", headers=headers)
