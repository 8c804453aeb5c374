"""Choose among a tenant's replicas for one request: by model, route and health, and then by its party's own load."""

from collections import Counter
from collections.abc import Collection

from partywall.gateway.refusal import Refusal, unavailable
from partywall.gateway.replica import Replica
from partywall.gateway.request.balancing import in_order
from partywall.gateway.request.tenant import Tenant
from partywall.policy.plan import TenantPlan

Offers = dict[Replica, str]
"""Offers map each replica to its engine's name for the requested model."""
_NO_PRIVATE_BACKEND = "a sensitive request needs a backend with a private partition and no speculation"


def usable(tenant: Tenant, route: str, model: str | None, flagged: bool, tried: Collection[object]) -> Offers:
    """Returns the usable replicas, or raises a `Refusal`. A replica whose `handling` is in `tried` is left out."""
    allowed, replicas = tenant.plan.config.models, tenant.replicas
    if allowed is not None and (model := model or allowed[0]) not in allowed:
        raise _no_such_model()
    offers = {each: name for each in replicas if (name := each.engine.engine_model(model))}
    if not offers and allowed is None:
        offers = {each: next(iter(each.engine.models.values())) for each in replicas if each.engine.takes_any_model}
    if not offers:
        # An engine that has never answered may be the one that has the model.
        unheard = (each.engine.refusal(route) for each in replicas if not each.engine.models)
        refusal = next(filter(None, unheard), None)
        if not refusal and any(each.engine.is_checking(route, model) for each in replicas):
            refusal = unavailable(
                "backend_not_verified", "the engine has not passed its isolation check with this model"
            )
        raise refusal or _no_such_model()
    if flagged and not (offers := {each: offers[each] for each in offers if each.engine.plan.takes_flagged}):
        raise Refusal(400, "no_private_backend", _NO_PRIVATE_BACKEND)
    refusals = []
    for replica, name in list(offers.items()):
        if (refusal := replica.refusal(route, name, tenant.plan)) or (tried and replica.engine.plan.handling in tried):
            refusals += [refusal] if refusal else []
            del offers[replica]
    if not offers:
        raise max(refusals, key=lambda refusal: refusal.status, default=_no_such_model())
    return offers


def balanced(offers: Offers, conversation: bytes, tenant: TenantPlan, loads: Counter[str]) -> list[Replica]:
    """A replica on which a request has just failed goes last, until its prober has tried it."""
    by_name = {replica.engine.name: replica for replica in offers}
    ordered = in_order(conversation, {name: each.engine.plan.pool_size for name, each in by_name.items()}, loads)
    return sorted((by_name[name] for name in ordered), key=lambda replica: replica.engine.is_suspect_for(tenant))


def _no_such_model() -> Refusal:
    return Refusal(404, "model_not_found", "this tenant has no such model", "model")
