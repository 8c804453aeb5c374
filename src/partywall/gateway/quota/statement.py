"""The accounts as the store has them, for the operator."""

import time
from dataclasses import dataclass

from partywall.errors import UserError
from partywall.gateway.quota.terms import leakage_basis, overrun_account, tenant_accounts
from partywall.gateway.store.choice import store_for
from partywall.gateway.store.interface import StoreError
from partywall.policy.plan import Plan


@dataclass(frozen=True)
class StatementLine:
    holder: str
    kind: str
    used: float
    drawn_ahead: float
    """Gateways have drawn this much and not used it. It counts against the limit until they give it back."""
    limit: float
    basis: str
    seconds_left: float


async def statement(plan: Plan, holder: str | None, reset: bool) -> list[StatementLine]:
    """Returns the accounts, nearest to their limit first. `holder` is a tenant, or a backend with windows."""
    rows = [
        (name, kind, terms, leakage_basis(tenant) if kind == "leakage" else "")
        for name, tenant in plan.tenants.items()
        for kind, terms in tenant_accounts(tenant).items()
    ]
    rows += [
        (backend.name, "overruns", overrun_account(backend), "proved") for backend in plan.backends if backend.turns
    ]
    if holder and not (rows := [row for row in rows if row[0] == holder]):
        raise UserError(f"no tenant or backend named {holder} has an account")
    store, now = store_for(plan), time.time()
    try:
        await store.open(serving=False)
        for _, _, terms, _ in rows if reset else ():
            await store.reset(terms.name, now)
        names = [terms.name for _, _, terms, _ in rows]
        balances, credit = await store.balances(names), await store.credit(names)
    finally:
        await store.close()
    entries = []
    for (name, kind, terms, basis), balance, reports in zip(rows, balances, credit, strict=True):
        scale, left = 1000 if basis else 1, max(0.0, balance.ends_at - now)
        drawn = balance.used if left else 0
        ahead = min(drawn, max(0, sum(report.used for report in reports if report.ends_at == balance.ends_at)))
        entries.append(
            StatementLine(name, kind, (drawn - ahead) / scale, ahead / scale, terms.limit / scale, basis, left)
        )
    return sorted(entries, key=lambda entry: -entry.used / max(entry.limit, 1e-9))


async def statement_or_reason(plan: Plan) -> list[StatementLine] | str:
    try:
        return await statement(plan, None, reset=False)
    except (UserError, StoreError) as error:
        return str(error)
