"""From a client's body to a job: rebuilt from the allowlist, held to the tenant's caps, and routed."""

import os

from msgspec import Struct

from partywall.gateway.engine.backend import Backend
from partywall.gateway.engine.continuation import is_plain_text
from partywall.gateway.engine.ticket import Job
from partywall.gateway.refusal import Refusal, invalid
from partywall.gateway.request.routing import choose
from partywall.gateway.request.tenant import Tenant
from partywall.isolation.calendar import Calendar, Demand
from partywall.isolation.costs import Costs
from partywall.isolation.partition import salt_of
from partywall.policy.plan import MASKED_MAX_TOKENS, TenantPlan
from partywall.wire.dialect import Dialect, Stamp
from partywall.wire.shape import Json, ShapeError, decode_object, encode

SENSITIVE_HEADER = "x-partywall-sensitive"
_LONGEST_MODEL_NAME = 512
_MOST_TOKENS = 1 << 24
# Each input of an embeddings request is a sequence of its own in the engine.
_BYTES_PER_EXTRA_INPUT = 256
_UNSALTED = {"tools", "structured_output", "images"}


class Parsed(Struct, frozen=True):
    request: Json
    features: set[str]
    size: int


def is_marked(headers: dict[str, str]) -> bool:
    if SENSITIVE_HEADER not in headers:
        return False
    value = headers[SENSITIVE_HEADER].lower()
    if value not in ("true", "1", "yes", "false", "0", "no"):
        raise invalid(SENSITIVE_HEADER, "must be true or false")
    return value in ("true", "1", "yes")


def parse(dialect: Dialect, body: bytes) -> Parsed:
    """Touches no shared state, so it can run off the event loop."""
    try:
        request = dialect.rebuild_request(decode_object(body))
    except ShapeError as error:
        raise invalid(error.field, error.problem) from None
    size = len(encode(request))
    if dialect.name == "embeddings" and type(inputs := request["input"]) is list:
        size += _BYTES_PER_EXTRA_INPUT * max(0, sum(type(item) is not int for item in inputs) - 1)
    return Parsed(request, dialect.features(request), size)


def make_job(
    tenant: Tenant, user: str, marked: bool, dialect: Dialect, parsed: Parsed, secret: bytes, time: float
) -> Job:
    plan, request, features, size = tenant.plan, parsed.request, parsed.features, parsed.size
    if size > plan.max_bytes:
        raise Refusal(
            413, "request_too_large", f"the request is larger than max_prompt_kb ({plan.max_bytes / 1024:g} kB)"
        )
    asked_model = request.get("model")
    if asked_model and len(asked_model) > _LONGEST_MODEL_NAME:
        raise invalid("model", "is too long")
    backend, request["model"] = choose(tenant, dialect.name, asked_model, marked)
    if features:
        _check_features(features, plan, backend, marked)
    for name in backend.adapter.unsupported:
        if name in request:
            raise invalid(name, f"is not supported by {backend.config.engine}, which would ignore it")
    most_choices = 1 if marked else plan.rules.scheduling.max_choices
    if not 1 <= request.get("n", 1) <= most_choices:
        raise invalid("n", f"must be from 1 to max_choices ({most_choices})")

    demand = Demand(Costs(plan.rules.timing, size), 0, plan.turn)
    _limit_output(request, dialect, demand, plan, backend, features)
    streamed, options = request.pop("stream", False), request.pop("stream_options", {})
    scope = plan.scope(user, marked)
    counters = plan.rules.caching.show_cache_counters and not marked
    stamp = Stamp(
        dialect.id_prefix + os.urandom(12).hex(), int(time), asked_model or next(iter(backend.models)), counters
    )
    salt = salt_of(secret, scope) if scope else None
    # Counting tokens runs no model, so it must not disturb a slot.
    slots = None if dialect.name == "count_tokens" else backend.slots_for(plan)
    wants_usage = bool(options.get("include_usage"))
    return Job(backend, dialect, request, stamp, demand, salt, slots, streamed, wants_usage, needs_open_route=True)


def _check_features(features: set[str], tenant: TenantPlan, backend: Backend, marked: bool) -> None:
    allowed = tenant.rules.requests
    if "logprobs" in features and (marked or not allowed.logprobs):
        raise invalid("logprobs", "is not allowed by this tenant's policy (requests.logprobs), nor when padded")
    if "remote_media" in features and not allowed.remote_media:
        raise invalid("image_url", "must be inline data: this tenant's policy keeps the engine from fetching URLs")
    if "images" in features and backend.plan.masked and not backend.plan.dedicated:
        raise invalid("image_url", "is refused under windows and pacing: an image's size does not bound its cost")
    if (unsalted := features & _UNSALTED) and backend.plan.refuses_unsalted(tenant, marked):
        field = {"tools": "tools", "structured_output": "response_format", "images": "image_url"}[min(unsalted)]
        raise invalid(field, "would use an engine cache that no salt covers; see caching.unsalted_caches")


def _limit_output(
    request: Json, dialect: Dialect, demand: Demand, tenant: TenantPlan, backend: Backend, features: set[str]
) -> None:
    field, cap, quota = dialect.limit_field, tenant.max_tokens, tenant.rules.metering.quota
    asked = request.get(field) if field else None
    if field:
        if asked is not None and not 1 <= asked <= (cap or _MOST_TOKENS):
            raise invalid(field, f"must be from 1 to max_tokens ({cap or _MOST_TOKENS})")
        demand.tokens = asked or cap or (MASKED_MAX_TOKENS if quota and quota.tokens else _MOST_TOKENS)
    if backend.gate:
        # Where the seams fall depends on the engine's speed, which a paced tenant must not see.
        can_resume = dialect.name in backend.adapter.resumes and not tenant.paced and is_plain_text(request, features)
        _fit_to_turn(demand, backend.gate.calendar, can_resume, field if asked else None)
    if field and demand.tokens < _MOST_TOKENS:
        request[field] = demand.tokens


def _fit_to_turn(demand: Demand, calendar: Calendar, can_resume: bool, asked_in: str | None) -> None:
    usable = calendar.usable(demand.turn)
    if not (whole := demand.costs.tokens_within(usable)):
        raise Refusal(
            400, "request_too_large", f"the prompt alone does not fit this tenant's window ({usable:g} s usable)"
        )
    resumed = calendar.longest_resumed(demand) if can_resume else 0
    if demand.tokens > max(whole, resumed):
        if asked_in:
            why = "" if can_resume else ", and this request cannot be resumed in the next"
            raise invalid(asked_in, f"must be at most {max(whole, resumed)}: no more fits this tenant's window{why}")
        demand.tokens = max(whole, resumed)
    demand.resumable = 1 < demand.tokens <= resumed
