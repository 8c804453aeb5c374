"""The list of a tenant's models, in a form that both the OpenAI and the Anthropic SDK read."""

from urllib.parse import unquote

from partywall.gateway.refusal import Refusal
from partywall.gateway.request.tenant import Tenant
from partywall.net.exchange import Exchange
from partywall.wire.shape import Json, encode

_MODELS = "/v1/models"


def list_models(exchange: Exchange, tenant: Tenant) -> bytes:
    if exchange.method != "GET" or not (exchange.path == _MODELS or exchange.path.startswith(f"{_MODELS}/")):
        raise Refusal(404, "not_found", "the gateway has no such route")
    same = {
        "object": "model",
        "type": "model",
        "owned_by": "partywall",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
    }
    models: dict[str, Json] = {
        name: {"id": name, "display_name": name, **same} for backend in tenant.backends for name in backend.models
    }
    answer: Json | None = {"object": "list", "data": list(models.values()), "has_more": False}
    if exchange.path != _MODELS and not (answer := models.get(unquote(exchange.path.removeprefix(f"{_MODELS}/")))):
        raise Refusal(404, "model_not_found", "this tenant has no such model")
    return encode(answer)
