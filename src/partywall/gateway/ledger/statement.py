"""The accounts as the store has them, for the operator."""

import time
from dataclasses import dataclass

from partywall.errors import UserError
from partywall.gateway.ledger.terms import allowance_account, leakage_basis, tenant_accounts
from partywall.gateway.store.choice import store_for
from partywall.policy.plan import Plan


@dataclass(frozen=True)
class Entry:
    holder: str
    kind: str
    used: float
    """Includes what running gateways have drawn ahead."""
    limit: float
    basis: str
    seconds_left: float


async def statement(plan: Plan, holder: str | None, reset: bool) -> list[Entry]:
    """`holder` is a tenant, or a backend with windows."""
    rows = [
        (name, kind, terms, leakage_basis(tenant) if kind == "leakage" else "")
        for name, tenant in plan.tenants.items()
        for kind, terms in tenant_accounts(tenant).items()
    ]
    rows += [
        (backend.name, "overruns", allowance_account(backend), "proved") for backend in plan.backends if backend.turns
    ]
    if holder and not (rows := [row for row in rows if row[0] == holder]):
        raise UserError(f"no tenant or backend named {holder} has an account")
    store, now = store_for(plan), time.time()
    try:
        await store.open(serving=False)
        for _, _, terms, _ in rows if reset else ():
            await store.reset(terms.name, now)
        balances = await store.balances([terms.name for _, _, terms, _ in rows])
    finally:
        await store.close()
    return [
        Entry(name, kind, balance.used / scale * (left > 0), terms.limit / scale, basis, left)
        for (name, kind, terms, basis), balance in zip(rows, balances, strict=True)
        for scale, left in [(1000 if basis else 1, max(0.0, balance.ends_at - now))]
    ]
