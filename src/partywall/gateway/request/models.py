"""The list of a tenant's models, in a form that both the OpenAI and the Anthropic SDK read."""

from urllib.parse import unquote

from partywall.gateway.refusal import Refusal
from partywall.gateway.request.tenant import Tenant
from partywall.net.exchange import Exchange
from partywall.wire.routes import bare_path
from partywall.wire.shape import encode

_ALIKE = {
    "object": "model",
    "type": "model",
    "owned_by": "partywall",
    "created": 0,
    "created_at": "1970-01-01T00:00:00Z",
}
# Each client has its own name for the context length.
_CONTEXT_FIELDS = ("max_model_len", "context_length", "max_input_tokens")


def list_models(exchange: Exchange, tenant: Tenant) -> bytes:
    route, _, wanted = bare_path(exchange.path).partition("/")
    if route != "models" or exchange.method not in ("GET", "HEAD"):
        raise Refusal(404, "not_found", "the gateway has no such route")
    limits: dict[str, list[int]] = {}
    for replica in tenant.replicas:
        own = [control.longest_request(tenant.plan) for control in replica.controls]
        for name, engines_name in replica.engine.models.items():
            if name in (tenant.plan.config.models or (name,)):
                limits.setdefault(name, []).extend(
                    filter(None, [replica.engine.context_tokens.get(engines_name), *own])
                )
    # A model's smallest limit is shown, since any of its replicas may get the request.
    models = {
        name: {
            "id": name,
            "display_name": name,
            **_ALIKE,
            **{field: min(tokens) for field in _CONTEXT_FIELDS if tokens},
        }
        for name, tokens in limits.items()
    }
    if not wanted:
        return encode({"object": "list", "data": list(models.values()), "has_more": False})
    if unquote(wanted) not in models:
        raise Refusal(404, "model_not_found", "this tenant has no such model")
    return encode(models[unquote(wanted)])
