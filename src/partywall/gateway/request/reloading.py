"""What becomes of a request that is under way when the keys or the policy change."""

from partywall.gateway.backend.ticket import Ticket
from partywall.gateway.refusal import Refusal
from partywall.gateway.request.context import Context
from partywall.policy.plan import TenantPlan


def may_start(context: Context, ticket: Ticket, admitted_as: TenantPlan, headers: dict[str, str], user: str) -> bool:
    """One that has not reached its engine goes on only if it would be admitted in the same way now."""
    try:
        tenant, user_now = context.identify(headers)
    except Refusal:
        return False
    same_caller = (tenant.plan.name, user_now) == (admitted_as.name, user)
    return same_caller and ticket.backend in tenant.backends and tenant.plan.protection == admitted_as.protection


def may_finish(context: Context, ticket: Ticket) -> bool:
    """One that has reached it goes on, unless its tenant is gone or it now runs beside someone protected from it."""
    if ticket.tenant not in context.identifier.tenants:
        return False
    same_engine = (each for each in context.plan.backends if each.engine_id == ticket.backend.plan.engine_id)
    return all(backend.lets_finish(ticket.tenant, ticket.backend.plan) for backend in same_engine)
