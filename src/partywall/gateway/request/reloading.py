"""What becomes of a request that is under way when the keys or the policy change."""

from partywall.gateway.backend.ticket import Ticket
from partywall.gateway.refusal import Refusal
from partywall.gateway.request.context import Context
from partywall.gateway.request.tenant import Tenant
from partywall.policy.plan import TenantPlan


def same_caller(
    context: Context, ticket: Ticket, admitted_as: TenantPlan, headers: dict[str, str], user: str
) -> Tenant | None:
    """The request's tenant as it is now, if that would admit it in the same way, on one backend or another."""
    try:
        tenant, user_now = context.identify(headers)
    except Refusal:
        return None
    plan = tenant.plan
    is_same = (plan.name, user_now, plan.protection) == (admitted_as.name, user, admitted_as.protection)
    return tenant if is_same and (plan.config.models is None or ticket.heading.model in plan.config.models) else None


def may_finish(context: Context, ticket: Ticket) -> bool:
    """One that has reached it goes on, unless its tenant is gone or it now runs beside someone protected from it."""
    if ticket.tenant not in context.identifier.tenants:
        return False
    same_engine = (each for each in context.plan.backends if each.engine_id == ticket.backend.plan.engine_id)
    return all(backend.lets_finish(ticket.tenant, ticket.backend.plan) for backend in same_engine)
