"""From a rebuilt request to a ticket: routed, and held to its tenant's caps."""

import os
import random

from msgspec.structs import replace

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.shares.core.messages import Stamp, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.windows.continuation import is_plain_text
from partywall.controls.windows.core.calendar import Calendar
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.ticket import SEED_BITS, ShareTerms, Ticket
from partywall.gateway.refusal import Refusal, invalid, shares_not_in_force
from partywall.gateway.request.features import check_features
from partywall.gateway.request.parsing import Parsed
from partywall.gateway.request.routing import choose
from partywall.gateway.request.tenant import Tenant
from partywall.policy.plan import MASKED_MAX_TOKENS, TenantPlan
from partywall.wire.dialect import Dialect, Heading

SENSITIVE_HEADER = "x-partywall-sensitive"
_MOST_TOKENS = 1 << 24
_COMPILED = ("tools", "structured_output", "grammar")


def is_flagged(headers: dict[str, str]) -> bool:
    if SENSITIVE_HEADER not in headers:
        return False
    value = headers[SENSITIVE_HEADER].lower()
    if value not in ("true", "1", "yes", "false", "0", "no"):
        raise invalid(SENSITIVE_HEADER, "must be true or false")
    return value in ("true", "1", "yes")


def issue_ticket(
    tenant: Tenant,
    user: str,
    flagged: bool,
    dialect: Dialect,
    parsed: Parsed,
    bulk: bytes,
    secret: bytes,
    time: float,
    rng: random.Random,
) -> Ticket:
    plan, request = tenant.plan, parsed.request
    if parsed.size > plan.max_bytes:
        raise Refusal(
            413, "request_too_large", f"the request is larger than max_prompt_kb ({plan.max_bytes / 1024:g} kB)"
        )
    asked_model = request.get("model")
    backend, request["model"] = choose(tenant, dialect.name, asked_model, flagged)
    if parsed.features:
        check_features(parsed.features, plan, backend.plan, flagged)
    for name in backend.adapter.unsupported + backend.facts.unsupported:
        if name in request or name in parsed.bulky_fields:
            raise invalid(name, f"is not supported by {backend.config.engine}, which would ignore it")
    if backend.plan.hides_load and dialect.name in backend.facts.unseeded_routes and request.get("temperature") != 0:
        problem = "must be 0, since the engine samples all tenants' replies from one random stream"
        raise invalid("temperature", f"{problem}; the operator can {backend.adapter.advice_on_seeds}")
    most_choices = 1 if flagged else plan.rules.scheduling.max_choices
    if not 1 <= request.get("n", 1) <= most_choices:
        raise invalid("n", f"must be from 1 to max_choices ({most_choices})")
    if parsed.choices > most_choices:
        raise invalid(
            "prompt", f"asks for {parsed.choices} texts, and max_choices is {most_choices}; send fewer prompts"
        )

    demand = _demand(parsed, dialect, plan, backend)
    imposed_cap = None
    if dialect.limit_field and demand.tokens < _MOST_TOKENS:
        imposed_cap = None if request.get(dialect.limit_field) == demand.tokens else demand.tokens
        request[dialect.limit_field] = demand.tokens
    streamed, options = request.pop("stream", False), request.pop("stream_options", {})
    scope = plan.scope(user, flagged)
    salt = salt_of(secret, scope) if scope else None
    # Left to itself the engine would choose a rank by load.
    rank_key = salt or (salt_of(secret, ("tenant", plan.name)) if backend.shares else None)
    counters = plan.rules.caching.show_cache_counters and not flagged
    model = asked_model or next(iter(backend.models))
    return Ticket(
        backend,
        dialect,
        request,
        Heading(dialect.id_prefix + os.urandom(12).hex(), int(time), model, counters),
        demand,
        salt=salt,
        # Tokenising runs no model, so it must not disturb a slot.
        slots=backend.slots_for(plan) if dialect.runs_model else None,
        rank=rank_of(rank_key, backend.ranks),
        streamed=streamed,
        wants_usage=bool(options.get("include_usage")),
        tenant=plan.name,
        bulk=bulk,
        imposed_cap=imposed_cap,
        seed=rng.getrandbits(SEED_BITS) if backend.plan.hides_load else 0,
        share=_share_terms(parsed, plan, backend, demand.tokens) if backend.shares else None,
    )


def stamp_for_share(ticket: Ticket, not_before: float) -> Ticket:
    link = ticket.backend.shares
    assert link and ticket.share
    if ticket.share.name != POOL and not link.serves(ticket.share.name):
        raise shares_not_in_force()  # It stopped while this request waited for a lane.
    if not ticket.dialect.runs_model:
        return ticket
    stamp = Stamp(ticket.heading.id, ticket.share.name, microseconds(link.epoch + not_before))
    return replace(ticket, share_stamp=link.seal.write_stamp(stamp))


def _share_terms(parsed: Parsed, tenant: TenantPlan, backend: Backend, tokens: int) -> ShareTerms:
    ticks = backend.config.ticks
    assert ticks
    has_grammar = not parsed.features.keys().isdisjoint(_COMPILED)
    allowance = ticks.allowance_for(parsed.size, has_grammar)
    most_tokens = min(tokens, backend.context_tokens.get(parsed.request["model"], tokens))
    return ShareTerms(tenant.share, ticks.tick, ticks.hold, allowance, ticks.allowance_for(0), most_tokens, has_grammar)


def _demand(parsed: Parsed, dialect: Dialect, tenant: TenantPlan, backend: Backend) -> Demand:
    field, cap, quota = dialect.limit_field, tenant.max_tokens, tenant.rules.metering.quota
    asked, tokens = parsed.request.get(field) if field else None, 0
    if field:
        if asked is not None and not 1 <= asked <= (cap or _MOST_TOKENS):
            raise invalid(field, f"must be from 1 to max_tokens ({cap or _MOST_TOKENS})")
        tokens = asked or cap or (MASKED_MAX_TOKENS if quota and quota.tokens else _MOST_TOKENS)
    demand = Demand(Costs(tenant.rules.timing, parsed.size), tokens, tenant.turn)
    if not backend.gate:
        return demand
    # Where the segments end depends on the engine's speed, which a paced tenant must not see.
    may_resume = backend.resumes(dialect.name, parsed.request["model"]) and not tenant.paced and not parsed.bulky_fields
    can_resume = may_resume and is_plain_text(parsed.request) and not parsed.features
    return fit_to_turn(demand, backend.gate.calendar, can_resume, field if asked else None)


def fit_to_turn(demand: Demand, calendar: Calendar, can_resume: bool, asked_in: str | None) -> Demand:
    usable = calendar.usable(demand.turn)
    if not (whole := demand.costs.tokens_within(usable)):
        raise Refusal(
            400, "request_too_large", f"the prompt alone does not fit this tenant's window ({usable:g} s usable)"
        )
    resumed = calendar.longest_resumed(demand) if can_resume else 0
    most = max(whole, resumed)
    if asked_in and demand.tokens > most:
        why = "" if can_resume else ", and this request cannot be resumed in the next"
        raise invalid(asked_in, f"must be at most {most}: no more fits this tenant's window{why}")
    tokens = min(demand.tokens, most)
    return Demand(demand.costs, tokens, demand.turn, resumable=1 < tokens <= resumed)
