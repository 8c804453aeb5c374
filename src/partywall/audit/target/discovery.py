"""Find where a server's API starts, which model it serves and which engine it is."""

import msgspec

from partywall.audit.target.caller import BUSY_OR_AWAY, Caller
from partywall.audit.target.endpoint import LONGEST_WAIT, RateLimitedError, RejectedError, Target, UnavailableError
from partywall.audit.target.identities import proxy_notes
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.net.response import NetworkError, Response
from partywall.wire.dialect import count, dig, objects
from partywall.wire.engine_names import engine_of
from partywall.wire.shape import Json, object_or_empty

_API_ROOTS = ("/v1", "")
_MOST_TRIED = 8
_VERSION_PAGES = {
    "vllm": ("/version", "version"),
    "llama.cpp": ("/props", "build_info"),
    "ollama": ("/api/version", "version"),
}


async def discover(target: Target, route: str) -> None:
    """Fill in the target's model and engine. On return, `route` is known to serve every key."""
    victim = target.callers["victim"]
    response, models = await _list_models(target, "victim")
    for role, caller in target.callers.items():
        if caller.identity.url == victim.identity.url:
            _set_root(caller, victim.identity.api_root)
        else:
            await _list_models(target, role)
    target.models = [model["id"] for model in models]
    errors = []
    # The first model that serves the route is audited in full. The screens try the others.
    for entry in _models_to_try(target, models, response.status):
        target.model, target.engine = target.settings.model or entry["id"], engine_of(entry, response.headers)
        target.context_tokens = count(entry.get("max_model_len") or dig(entry, "meta", "n_ctx"))
        try:
            await (target.try_route(route) if models else _try_each_root(target, route))
        except (RateLimitedError, UnavailableError):
            raise
        except UserError as error:
            errors.append(error)
        else:
            target.engine_version = await _version(target)
            return
    raise errors[0]


def _set_root(caller: Caller, root: str) -> None:
    caller.identity = msgspec.structs.replace(caller.identity, api_root=root)


async def _list_models(target: Target, role: str) -> tuple[Response, list[Json]]:
    """Point the role's caller at the API root that lists models. If none does, return the usual root's response."""
    caller, responses = target.callers[role], []
    for root in _API_ROOTS:
        response, body = await _get_patiently(caller, f"{root}/models{caller.identity.query}", target.settings.timeout)
        models = [model for model in objects(object_or_empty(body).get("data")) if type(model.get("id")) is str]
        if models:
            _set_root(caller, root)
            return response, models
        responses.append(response)
    for response in responses if not target.settings.model else ():
        target.check_key(role, response.status)
    return responses[0], []


async def _get_patiently(caller: Caller, path: str, timeout: float) -> tuple[Response, bytes]:
    """A busy server is waited for. One that cannot be reached at the start is more likely a wrong URL."""
    try:
        return await caller.get_patiently(path, BUSY_OR_AWAY, now() + LONGEST_WAIT, timeout)
    except (NetworkError, TimeoutError) as error:
        url = caller.identity.url
        raise UserError(". ".join([f"{url}: {str(error) or 'no answer'}", *proxy_notes(url)])) from None


def _models_to_try(target: Target, models: list[Json], status: int) -> list[Json]:
    if not (asked := target.settings.model):
        if not models:
            url = target.callers["victim"].identity.url
            raise UserError(f"{url} lists no models (HTTP {status}); check the URL, or name one with --model")
        return models[:_MOST_TRIED]
    entries = [model for model in models if model["id"] in (asked, f"{asked}:latest", f"models/{asked}")]
    if models and not entries:
        raise UserError(f"the server has no model {asked!r}; it lists {target.scrub(', '.join(target.models))}")
    target.models = [asked if model in entries else model["id"] for model in models]
    return entries[:1] or [{}]


async def _try_each_root(target: Target, route: str) -> None:
    errors = []
    for root in _API_ROOTS:
        for caller in target.callers.values():
            _set_root(caller, root)
        try:
            await target.try_route(route)
        except RejectedError as error:
            errors.append(str(error))
        else:
            return
    raise UserError("; and ".join(errors))


async def _version(target: Target) -> str | None:
    if target.engine not in _VERSION_PAGES:
        return None
    path, name = _VERSION_PAGES[target.engine]
    try:
        version = object_or_empty((await target.callers["victim"].get(path))[1]).get(name)
    except (NetworkError, TimeoutError):
        return None
    return target.scrub(version) if type(version) is str else None
