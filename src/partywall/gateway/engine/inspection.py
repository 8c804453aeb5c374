"""Ask an engine what it is. This sends no prompt."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial

from partywall.gateway.engine.adapters.adapter import Facts
from partywall.gateway.engine.engine import Engine
from partywall.gateway.events import warn
from partywall.net.response import NetworkError
from partywall.wire.dialect import count, objects
from partywall.wire.shape import object_or_empty

_PATIENCE_SECONDS = 10.0


class BusyError(NetworkError):
    """The engine is reachable, but answers HTTP 429."""


class Misfit(Exception):
    """The engine is not what the policy declares."""


async def list_models(engine: Engine) -> dict[str, str]:
    """Returns the engine's name for each model, by the name that clients use."""
    listed = objects(object_or_empty(await _get(engine, "/v1/models") or b"").get("data"))
    names = {model["id"]: count(model.get("max_model_len")) for model in listed if type(model.get("id")) is str}
    engine.context_tokens |= {name: tokens for name, tokens in names.items() if tokens}
    if not (models := engine.plan.declared_models or {name: name for name in names}):
        raise NetworkError("it lists no models; check its url, or declare `models`")
    return models


async def facts_of(engine: Engine) -> Facts:
    facts = await engine.adapter.inspect(partial(_get, engine))
    if engine.plan.abilities.partition != "salt" or engine.plan.has_shares:
        return facts
    # vllm-router and SGLang's router have this page, and take their other pages from one of their workers.
    return replace(facts, workers=len(objects(object_or_empty(await _get(engine, "/workers") or b"").get("workers"))))


async def inspect(engine: Engine, models: dict[str, str]) -> None:
    facts = engine.facts = await facts_of(engine)
    declared, engine.total_slots = engine.config, engine.config.slots or facts.slots or 0
    if problem := engine.misfit():
        raise Misfit(problem)
    if facts.speculation is None and declared.speculation != "shared_pool" and not engine.first_model:
        cause = f"it does not show whether it speculates, so `speculation: {declared.speculation}` is taken on trust"
        warn("speculation_unchecked", backend=engine.name, cause=cause)
    # Where load is hidden, the count never falls, or the engine would choose among its ranks by load.
    engine.ranks = declared.ranks or max(facts.ranks or 1, engine.ranks if engine.plan.hides_load else 1)
    engine.first_model = next(iter(models.values()))
    if facts.context_tokens:
        engine.context_tokens |= dict.fromkeys(models.values(), facts.context_tokens)


async def _get(engine: Engine, path: str) -> bytes | None:
    """Returns None if the engine does not offer this page."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            response = await engine.transport.request("GET", path, engine.headers, silence=_PATIENCE_SECONDS)
            with contextlib.closing(response):
                body, status = await response.body(), response.status
    except TimeoutError:
        raise NetworkError(f"no answer for {path}") from None
    if status == 429:
        raise BusyError("it answers HTTP 429")
    if path == "/v1/models" and status in (401, 403):
        raise NetworkError("it refuses the backend's api_key")
    # A router can fail to list models that it serves, and a policy that declares them needs no list.
    if status in (502, 503, 504) or (path == "/v1/models" and status >= 500 and not engine.config.models):
        raise NetworkError(f"it answers HTTP {status}")
    return body if status == 200 else None
