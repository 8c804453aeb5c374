"""What a running gateway can take from a new policy, and what needs a restart."""

from collections.abc import Iterator

from partywall.net.address import Address
from partywall.policy.plan import BackendPlan, Plan


def masking_terms(plan: Plan) -> list[object]:
    """Returns what all gateway replicas must agree on. With no pacing it is as in 0.1.0, so the releases can mix."""
    pacing = {backend.engine_id: _paced(backend) for backend in plan.backends if _paced(backend)}
    return [*sorted(_windows(plan).items()), *sorted(pacing.items())]


def restart_reasons(running: Plan, new: Plan, store_is_shared: bool) -> Iterator[str]:
    if _windows(new) != _windows(running):
        yield "the windows differ, and two calendars cannot share an engine; restart instead"
    elif store_is_shared and masking_terms(new) != masking_terms(running):
        yield "pacing differs, and replicas must agree on it; stop them all and restart"
    if new.policy.store != running.policy.store or (new.policy.tls is None) != (running.policy.tls is None):
        yield "the store, and whether TLS is on, change only with a restart"
    earlier = {backend.engine_id: backend.member_names for backend in running.backends}
    for backend in new.backends:
        covered = backend.partitioned or backend.abilities.partitioned_routes == backend.routes
        if not covered and earlier.get(backend.engine_id, frozenset()) - backend.member_names:
            yield f"{backend.name} holds a former tenant's prompts outside any partition; restart it and the gateway"


def keeps_health(running: BackendPlan, new: BackendPlan) -> bool:
    """Returns whether what the canaries showed of an engine under the running plan holds under the new one."""

    def shown(backend: BackendPlan) -> tuple[object, ...]:
        config = backend.config
        # An address that passes from one name to another may have passed to another engine.
        host = Address.parse(backend.declared_url or config.url).host
        caches = config.secret_prefix, config.prefix_cache, config.router_follows, config.first_tier_tokens
        return host, config.engine, *caches, config.slots, config.ranks

    asks_more = new.partitioned and not (running.partitioned and running.expects_reuse == new.expects_reuse)
    return shown(running) == shown(new) and not asks_more


def check_terms(backend: BackendPlan) -> object:
    """When these settings change, each route has a thorough check again, and stays open unless that finds a leak."""
    config = backend.config
    sizes = config.canary_kb, config.replicas
    return *sizes, config.speculation, config.control, backend.routes, backend.declared_models, backend.partitioned


def _windows(plan: Plan) -> dict[str, object]:
    windowed = (backend for backend in plan.backends if backend.turns)
    return {backend.engine_id: (backend.name, backend.turns, backend.guard) for backend in windowed}


def _paced(backend: BackendPlan) -> list[str]:
    return ["all"] if backend.all_paced else sorted(member.name for member in backend.members if member.paced)
