"""From a rebuilt request to a ticket: routed, and held to its tenant's caps."""

import os
import random
from collections.abc import Sequence
from typing import NamedTuple

from partywall.controls.core.demand import Costs, Demand
from partywall.gateway.control import Admission
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.ticket import SEED_BITS, Ticket
from partywall.gateway.refusal import Refusal, invalid
from partywall.gateway.release.direct import Direct
from partywall.gateway.release.interface import Schedule
from partywall.gateway.replica import Replica
from partywall.gateway.request.context import Context
from partywall.gateway.request.parsing import Parsed
from partywall.gateway.request.routing import balanced, usable
from partywall.gateway.request.tenant import Tenant
from partywall.policy.plan import MASKED_MAX_TOKENS, TenantPlan
from partywall.wire.dialect import Dialect, Heading
from partywall.wire.shape import Json

SENSITIVE_HEADER = "x-partywall-sensitive"
_MOST_TOKENS = 1 << 24
_DIRECT = Direct()


def is_flagged(headers: dict[str, str]) -> bool:
    if SENSITIVE_HEADER not in headers:
        return False
    value = headers[SENSITIVE_HEADER].lower()
    if value not in ("true", "1", "yes", "false", "0", "no"):
        raise invalid(SENSITIVE_HEADER, "must be true or false")
    return value in ("true", "1", "yes")


class Arrival(NamedTuple):
    """An arrival is a request that has been read and rebuilt. Its `time` is a time of day."""

    user: str
    flagged: bool
    dialect: Dialect
    parsed: Parsed
    bulk: bytes
    time: float
    rng: random.Random
    conversation: bytes


def issue_ticket(
    context: Context, tenant: Tenant, arrival: Arrival, earlier: Sequence[Ticket]
) -> tuple[Ticket, Schedule]:
    """Make a ticket for the first replica that admits the request. One may refuse what another can serve.

    `earlier` are the request's tickets for replicas that it could not be sent to.
    """
    plan, (user, flagged, dialect, parsed, _, _, _, conversation) = tenant.plan, arrival
    if parsed.size > plan.max_bytes:
        message = f"the request is larger than max_prompt_kb ({plan.max_bytes / 1024:g} kB)"
        raise Refusal(413, "request_too_large", message)
    offers = usable(
        tenant, dialect.name, parsed.request.get("model"), flagged, [each.plan.handling for each in earlier]
    )
    replicas, refusals = list(offers), []
    if len(offers) > 1 and not plan.keeps_its_route:
        # The hash includes the secret, so that which replica gets busy says nothing about a prompt.
        owner = context.secret + repr(plan.scope(user, flagged)).encode()
        replicas = balanced(offers, owner + conversation, plan, context.loads_of(tenant))
    for replica in replicas:
        try:
            return _ticket_for(
                replica, offers[replica], plan, context.secret, arrival, earlier[-1] if earlier else None
            )
        except Refusal as refusal:
            refusals.append(refusal.with_traceback(None))
    raise refusals[0]


def _ticket_for(
    replica: Replica, model: str, tenant: TenantPlan, secret: bytes, arrival: Arrival, earlier: Ticket | None
) -> tuple[Ticket, Schedule]:
    engine, (user, flagged, dialect, parsed, bulk, time, rng, _) = replica.engine, arrival
    request: Json = parsed.request | {"model": model}
    field = dialect.limit_field
    demand = Demand(Costs(tenant.rules.timing, parsed.size), _most_tokens(request, dialect, tenant), tenant.turn)
    if field and request.get(field) != demand.tokens:
        request.pop(field, None)  # The cap is the gateway's own.
    is_public = not tenant.sensitive or engine.plan.dedicated
    admission = Admission(
        tenant,
        user,
        flagged,
        dialect,
        request,
        parsed.features,
        parsed.media,
        bool(bulk),
        secret,
        demand,
        _DIRECT,
        is_public,
    )
    _check_fields(admission, parsed, engine)
    for control in replica.controls:
        control.admit(admission)

    demand, imposed_cap = admission.demand, None
    if field and demand.tokens < _MOST_TOKENS:
        imposed_cap, request[field] = None if request.get(field) == demand.tokens else demand.tokens, demand.tokens
    # A padded or pinged stream has sent its id in its headers.
    reply_id = earlier.heading.id if earlier else dialect.id_prefix + os.urandom(12).hex()
    shown_model = parsed.request.get("model") or next(iter(engine.config.models or engine.models))
    heading = Heading(reply_id, int(time), shown_model, tenant.rules.caching.show_cache_counters and not flagged)
    ticket = Ticket(
        *(engine, engine.plan, dialect, request, heading, demand, admission.salt),
        # Tokenising runs no model, so it must not disturb a slot.
        slots=engine.slots_for(tenant) if dialect.runs_model else None,
        rank=admission.rank,
        streamed=request.pop("stream", False),
        wants_usage=bool(request.pop("stream_options", {}).get("include_usage")),
        tenant=tenant.name,
        bulk=bulk,
        imposed_cap=imposed_cap,
        seed=earlier.seed if earlier else rng.getrandbits(SEED_BITS),
        has_media="media" in parsed.features,
        party=tenant.party,
        is_public=admission.is_public,
        fetch=admission.fetch,
    )
    return ticket, admission.schedule


def _check_fields(admission: Admission, parsed: Parsed, engine: Engine) -> None:
    request, rules = admission.request, admission.tenant.rules
    if parsed.features and (admission.flagged or not rules.requests.logprobs):
        admission.refuse(("logprobs",), "is not allowed by this tenant's policy (requests.logprobs), nor when padded")
    if parsed.features and not rules.requests.remote_media:
        admission.refuse(("remote_media",), "must be inline data: this tenant's policy lets the engine fetch no URL")
    for name in engine.adapter.unsupported + engine.facts.unsupported:
        if name in request or name in parsed.bulky_fields:
            raise invalid(name, f"is not supported by {engine.config.engine}, which would ignore it")
    is_unseeded = engine.plan.hides_load and admission.dialect.name in engine.facts.unseeded_routes
    if is_unseeded and request.get("temperature") != 0:
        problem = "must be 0, since the engine samples all tenants' replies from one random stream"
        raise invalid("temperature", f"{problem}; the operator can {engine.adapter.advice_on_seeds}")
    most_choices = 1 if admission.flagged else rules.scheduling.max_choices
    if not 1 <= request.get("n", 1) <= most_choices:
        raise invalid("n", f"must be from 1 to max_choices ({most_choices})")
    if parsed.choices > most_choices:
        raise invalid("prompt", f"asks for {parsed.choices} texts, and max_choices is {most_choices}; send fewer")


def _most_tokens(request: Json, dialect: Dialect, tenant: TenantPlan) -> int:
    if not (field := dialect.limit_field):
        return 0
    asked, cap, quota = request.get(field), tenant.max_tokens, tenant.rules.metering.quota
    if asked is not None and not 1 <= asked <= _MOST_TOKENS:
        raise invalid(field, f"must be from 1 to {_MOST_TOKENS}")
    # Clients ask for their model's largest reply by default, so more than the cap is no error.
    return min(asked or cap, cap) if cap else asked or (MASKED_MAX_TOKENS if quota and quota.tokens else _MOST_TOKENS)
