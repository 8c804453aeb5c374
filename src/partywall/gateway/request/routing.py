"""Order a tenant's backends for one request: by model, route and health, and then by its party's own load."""

from collections import Counter
from collections.abc import Collection

from partywall.gateway.backend.backend import Backend
from partywall.gateway.refusal import Refusal
from partywall.gateway.request.balancing import in_order
from partywall.gateway.request.tenant import Tenant
from partywall.policy.plan import TenantPlan

Offer = tuple[Backend, str]
"""A backend, and its name for the model."""
_NO_PRIVATE_BACKEND = "a sensitive request needs a backend with a private partition and no speculation"


def usable(tenant: Tenant, route: str, model: str | None, flagged: bool, tried: Collection[Backend]) -> list[Offer]:
    """Raises a `Refusal` if there is none."""
    allowed = tenant.plan.config.models
    if allowed is not None and (model := model or allowed[0]) not in allowed:
        raise _no_such_model()
    offers = [(backend, name) for backend in tenant.backends if (name := backend.engine_model(model))]
    if not offers and allowed is None:
        offers = [(b, next(iter(b.models.values()))) for b in tenant.backends if b.takes_any_model]
    if not offers:
        # A backend that has never answered may be the one that has it.
        unheard = (backend.refusal(route) for backend in tenant.backends if not backend.models)
        raise next(filter(None, unheard), _no_such_model())
    if flagged and not (offers := [offer for offer in offers if offer[0].plan.takes_flagged]):
        raise Refusal(400, "no_private_backend", _NO_PRIVATE_BACKEND)
    refusals, open_offers = [], []
    for backend, name in offers:
        refusal = backend.refusal(route, name)
        for control in backend.controls if not refusal or refusal.status >= 500 else ():
            refusal = control.refusal(tenant.plan) or refusal
        if refusal:
            refusals.append(refusal)
        elif backend not in tried:
            open_offers.append((backend, name))
    if not open_offers:
        raise max(refusals, key=lambda refusal: refusal.status, default=_no_such_model())
    return open_offers


def balanced(offers: list[Offer], conversation: bytes, tenant: TenantPlan, loads: Counter[str]) -> list[Offer]:
    """A backend on which a request has just failed goes last, until its supervisor has tried it."""
    by_name = {offer[0].name: offer for offer in offers}
    weights = {name: backend.plan.pool_size for name, (backend, _) in by_name.items()}
    ordered = (by_name[name] for name in in_order(conversation, weights, loads))
    return sorted(ordered, key=lambda offer: offer[0].is_suspect_for(tenant))


def _no_such_model() -> Refusal:
    return Refusal(404, "model_not_found", "this tenant has no such model", "model")
