"""What windows give a tenant and cost the others, in the words of `partywall check`."""

from partywall.controls.core.demand import Costs
from partywall.policy.plan import MASKED_MAX_TOKENS, BackendPlan, TenantPlan
from partywall.policy.values import format_duration, whole_ms

# This many concurrent requests are taken to fill a GPU engine, if its backend does not declare `slots`.
_USUAL_BATCH = 64


def lost_capacity(backend: BackendPlan) -> str | None:
    """Returns a warning if windows leave ordinary tenants under half of the engine. A sensitive turn may be idle."""
    if not backend.turns:
        return None
    tenant, cycle = backend.batch_mates[min(backend.batch_mates)][0], sum(length for _, length in backend.turns)
    time, places = backend.usable_seconds(tenant) / cycle, backend.concurrency[tenant.turn]
    batch = backend.config.slots or (places if backend.abilities.partition == "slot" else _USUAL_BATCH)
    if time * min(1, places / batch) >= 0.5:
        return None
    better = "Give the sensitive tenants an engine of their own, with `tenants`"
    if backend.config.engine == "vllm":
        better = "Use shares (`sensitive_tenants: shares`), on a private replica if you have several engines"
    who = "one tenant" if tenant.turn else "the ordinary tenants"
    return (
        f"Windows take {backend.name} below half of its capacity: {who} can use it for {time:.0%} of the time, "
        f"with {places} requests at once. {better}."
    )


def largest_request(tenant: TenantPlan) -> int:
    timing = tenant.rules.timing
    windowed = [backend for backend in tenant.backends if backend.turns and timing.per_prompt_kb]
    fitting = (
        1024 * (backend.usable_seconds(tenant) - timing.first_token) / timing.per_prompt_kb for backend in windowed
    )
    return int(min([tenant.max_bytes, *fitting]))


def window_warnings(tenant: TenantPlan) -> list[str]:
    timing, largest, warnings = tenant.rules.timing, largest_request(tenant), []
    window = "window" if tenant.turn else "shared_window"
    for backend in (backend for backend in tenant.backends if backend.turns):
        if largest < tenant.max_bytes:
            needed = whole_ms(Costs(timing, tenant.max_bytes).first_token() + backend.guard)
            warnings.append(
                f"max_prompt_kb is {tenant.max_bytes / 1024:g}, but only {largest / 1024:.1f} kB fit a turn. "
                f"Raise `{window}` above {format_duration(needed)}, or lower `per_prompt_kb` if `calibrate` allows."
            )
        whole = Costs(timing, 1024).tokens_within(backend.usable_seconds(tenant))
        if whole < (tenant.max_tokens or MASKED_MAX_TOKENS):
            warnings.append(
                f"A reply with tools, structured output or `stop` must fit one turn, so it is cut at {whole} tokens "
                f"after a prompt of 1 kB, and sooner after a longer one. Raise `{window}`, or lower `per_token`."
            )
    return warnings


def window_cost(backend: BackendPlan, tenant: TenantPlan) -> str:
    turn, cycle = dict(backend.turns)[tenant.turn], sum(length for _, length in backend.turns)
    cost = f"{turn / cycle:.0%} of {backend.name}, and {format_duration(turn)} more of waiting in every cycle"
    if mates := backend.batch_mates.get(""):
        largest, places = largest_request(mates[0]) / 1024, backend.concurrency[""]
        cost += f"; with any window, the other {len(mates)} run {places} requests at once in all, of {largest:,.0f} kB"
    return cost
