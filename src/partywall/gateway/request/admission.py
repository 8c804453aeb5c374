"""From a rebuilt request to a ticket: routed, and held to its tenant's caps."""

import os
import random
from collections.abc import Sequence

from partywall.controls.core.demand import Costs, Demand
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.ticket import SEED_BITS, Ticket
from partywall.gateway.control import Admission
from partywall.gateway.refusal import Refusal, invalid
from partywall.gateway.release.direct import Direct
from partywall.gateway.release.interface import Schedule
from partywall.gateway.request.balancing import conversation_of
from partywall.gateway.request.context import Context
from partywall.gateway.request.parsing import Parsed
from partywall.gateway.request.routing import Offer, balanced, usable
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


def issue_ticket(
    context: Context,
    tenant: Tenant,
    user: str,
    flagged: bool,
    dialect: Dialect,
    parsed: Parsed,
    bulk: bytes,
    time: float,
    rng: random.Random,
    earlier: Sequence[Ticket] = (),
) -> tuple[Ticket, Schedule]:
    """For the first backend that takes the request. One with shares refuses an image, say, that another can serve.

    `earlier` are the request's tickets for backends that it could not be sent to.
    """
    plan = tenant.plan
    if parsed.size > plan.max_bytes:
        raise Refusal(
            413, "request_too_large", f"the request is larger than max_prompt_kb ({plan.max_bytes / 1024:g} kB)"
        )
    offers = usable(tenant, dialect.name, parsed.request.get("model"), flagged, [each.backend for each in earlier])
    # A padded or pinged stream has sent its id in its headers.
    reply_id = earlier[0].heading.id if earlier else dialect.id_prefix + os.urandom(12).hex()
    seed = earlier[-1].seed if earlier else 0
    if len(offers) > 1 and not plan.masked:
        # With the secret, so that the replica which gets busy says nothing of a prompt.
        owner = context.secret + repr(plan.scope(user, flagged)).encode()
        offers = balanced(
            offers, owner + conversation_of(dialect, parsed.request, bulk), plan, context.loads_of(tenant)
        )

    def ticket_for(offer: Offer) -> tuple[Ticket, Schedule]:
        backend, asked_model = offer[0], parsed.request.get("model")
        request: Json = parsed.request | {"model": offer[1]}
        demand = Demand(Costs(plan.rules.timing, parsed.size), _most_tokens(request, dialect, plan), plan.turn)
        if dialect.limit_field and request.get(dialect.limit_field) != demand.tokens:
            request.pop(dialect.limit_field, None)  # The cap is the gateway's own.
        admission = Admission(
            plan, user, flagged, dialect, request, parsed.features, bool(bulk), context.secret, demand, _DIRECT
        )
        admission.is_public = not plan.sensitive or backend.plan.dedicated
        _check_fields(admission, parsed, backend)
        for control in backend.controls:
            control.admit(admission)

        demand, imposed_cap = admission.demand, None
        if dialect.limit_field and demand.tokens < _MOST_TOKENS:
            imposed_cap = None if request.get(dialect.limit_field) == demand.tokens else demand.tokens
            request[dialect.limit_field] = demand.tokens
        streamed, options = request.pop("stream", False), request.pop("stream_options", {})
        counters = plan.rules.caching.show_cache_counters and not flagged
        model = asked_model or next(iter(plan.config.models or backend.models))
        ticket = Ticket(
            backend,
            dialect,
            request,
            Heading(reply_id, int(time), model, counters),
            demand,
            salt=admission.salt,
            # Tokenising runs no model, so it must not disturb a slot.
            slots=backend.slots_for(plan) if dialect.runs_model else None,
            rank=admission.rank,
            streamed=streamed,
            wants_usage=bool(options.get("include_usage")),
            tenant=plan.name,
            bulk=bulk,
            imposed_cap=imposed_cap,
            seed=(seed or rng.getrandbits(SEED_BITS)) if backend.plan.hides_load else 0,
            is_public=admission.is_public,
            resume=admission.resume,
        )
        return ticket, admission.schedule

    refusals = []
    for offer in offers:
        try:
            return ticket_for(offer)
        except Refusal as refusal:
            refusals.append(refusal.with_traceback(None))
    raise refusals[0]


def _check_fields(admission: Admission, parsed: Parsed, backend: Backend) -> None:
    request, rules = admission.request, admission.tenant.rules
    if parsed.features and (admission.flagged or not rules.requests.logprobs):
        admission.refuse(("logprobs",), "is not allowed by this tenant's policy (requests.logprobs), nor when padded")
    if parsed.features and not rules.requests.remote_media:
        admission.refuse(
            ("remote_media",), "must be inline data: this tenant's policy keeps the engine from fetching URLs"
        )
    for name in backend.adapter.unsupported + backend.facts.unsupported:
        if name in request or name in parsed.bulky_fields:
            raise invalid(name, f"is not supported by {backend.config.engine}, which would ignore it")
    is_unseeded = backend.plan.hides_load and admission.dialect.name in backend.facts.unseeded_routes
    if is_unseeded and request.get("temperature") != 0:
        problem = "must be 0, since the engine samples all tenants' replies from one random stream"
        raise invalid("temperature", f"{problem}; the operator can {backend.adapter.advice_on_seeds}")
    most_choices = 1 if admission.flagged else rules.scheduling.max_choices
    if not 1 <= request.get("n", 1) <= most_choices:
        raise invalid("n", f"must be from 1 to max_choices ({most_choices})")
    if parsed.choices > most_choices:
        raise invalid(
            "prompt", f"asks for {parsed.choices} texts, and max_choices is {most_choices}; send fewer prompts"
        )


def _most_tokens(request: Json, dialect: Dialect, tenant: TenantPlan) -> int:
    if not (field := dialect.limit_field):
        return 0
    asked, cap, quota = request.get(field), tenant.max_tokens, tenant.rules.metering.quota
    if asked is not None and not 1 <= asked <= _MOST_TOKENS:
        raise invalid(field, f"must be from 1 to {_MOST_TOKENS}")
    # Clients ask for their model's largest reply by default, so more than the cap is no error.
    return int(
        min(asked or _MOST_TOKENS, cap)
        if cap
        else asked or (MASKED_MAX_TOKENS if quota and quota.tokens else _MOST_TOKENS)
    )
