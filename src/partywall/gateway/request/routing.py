"""Choose the backend: by tenant, model, route and health. Never by load, and never by anyone's prompts."""

from partywall.gateway.backend.backend import Backend
from partywall.gateway.refusal import Refusal
from partywall.gateway.request.tenant import Tenant

_NO_PRIVATE_BACKEND = "a sensitive request needs a backend with a private partition and no speculation"


def choose(tenant: Tenant, route: str, model: str | None, flagged: bool) -> tuple[Backend, str]:
    """The backend, and its name for the model."""
    offers = [(backend, name) for backend in tenant.backends if (name := backend.engine_model(model))]
    offers = offers or [(b, next(iter(b.models.values()))) for b in tenant.backends if b.takes_any_model]
    if not offers:
        # A backend that has never answered may be the one that has it.
        unheard = (backend.refusal(route) for backend in tenant.backends if not backend.models)
        raise next(filter(None, unheard), Refusal(404, "model_not_found", "this tenant has no such model", "model"))
    if flagged and not (offers := [offer for offer in offers if offer[0].plan.takes_flagged]):
        raise Refusal(400, "no_private_backend", _NO_PRIVATE_BACKEND)
    refusals = []
    for backend, name in offers:
        refusal = backend.refusal(route, name)
        for control in backend.controls if not refusal or refusal.status >= 500 else ():
            refusal = control.refusal(tenant.plan) or refusal
        if not refusal:
            return backend, name
        refusals.append(refusal)
    raise max(refusals, key=lambda refusal: refusal.status)
