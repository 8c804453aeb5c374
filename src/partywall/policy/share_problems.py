"""What keeps a backend from having shares."""

import math
from collections.abc import Iterator

from partywall.policy.plan import BackendPlan

_MOST_SHARED_OUT = 0.99


def share_problems(backend: BackendPlan) -> Iterator[tuple[str, str]]:
    config = backend.config
    if not config.control:
        if config.ticks:
            yield "ticks", "are for a backend with `control`"
        return
    if not 0 < int(config.control.rpartition(":")[2]) < 65536:
        yield "control", "has a port that is out of range"
    if config.engine != "vllm":
        yield "control", "is for shares, which only vLLM has"
    if config.replicas > 1:
        yield "replicas", "`control` reaches only one engine; make each replica a backend with a `control` of its own"
    if (taken := sum(share.fraction for share in backend.shares.values())) > _MOST_SHARED_OUT + 1e-9:
        yield "control", f"its tenants' shares add up to {taken:.0%}; leave the pool {1 - _MOST_SHARED_OUT:.0%} or more"
        return
    if (taken := sum(share.memory or share.fraction for share in backend.shares.values())) > _MOST_SHARED_OUT + 1e-9:
        yield (
            "control",
            f"its tenants' memory adds up to {taken:.0%}; leave the pool {1 - _MOST_SHARED_OUT:.0%} or more",
        )
    if config.ticks and backend.rules.metering.stall_allowance_bits < (least := backend.least_stall_allowance):
        yield "ticks", f"need a `metering.stall_allowance_bits` of {math.ceil(least):,} or more"
    if (table := backend.table) and 0 < table.tick <= 1000 * table.cost.empty:
        yield "ticks", "an empty step would fill the tick; run `partywall calibrate --write` again"
