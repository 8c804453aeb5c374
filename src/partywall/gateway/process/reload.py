"""Read a new policy without stalling the requests of the old one.

With 10,000 tenants, parsing takes seconds, and so would one pass of the garbage collector over the result. So a
child process parses, a thread builds the plan in small steps, and the old plan is taken apart by hand.
"""

import asyncio
import pickle
from pathlib import Path

from partywall.errors import UserError
from partywall.gateway.identity.identifier import Identifier
from partywall.gateway.offload import ChildProcess, OffloadError
from partywall.gateway.process.slices import in_slices
from partywall.gateway.request.tenant import Tenant
from partywall.policy import schema
from partywall.policy.loading import load_policy
from partywall.policy.plan import Plan
from partywall.policy.resolve import PolicyProblems, resolve
from partywall.policy.schema import Policy


async def read_policy(path: Path, earlier: Identifier) -> tuple[Plan, Identifier]:
    child = ChildProcess(most_bytes=None)
    try:
        (policy, folder, tenants), _ = await child.run("", _load, b"", path)
        return await asyncio.to_thread(_build, policy, folder, tenants, earlier)
    except OffloadError:
        raise UserError("the process that reads the policy could not run") from None
    except PolicyProblems as error:
        raise UserError(error.problems[0][1]) from None
    finally:
        child.close()


def _load(_: bytes, path: Path) -> tuple[tuple[Policy, Path, list[bytes]], bytes]:
    plan = load_policy(path)
    # What a tenant left unset would be thousands of copies of the same defaults.
    tenants = [
        pickle.dumps({name: getattr(each, name) for name in each.model_fields_set}) for each in plan.policy.tenants
    ]
    return (plan.policy.model_copy(update={"tenants": []}), plan.folder, tenants), b""


def _build(policy: Policy, folder: Path, tenants: list[bytes], earlier: Identifier) -> tuple[Plan, Identifier]:
    policy.tenants.extend(schema.Tenant.model_construct(**pickle.loads(each)) for each in tenants)
    plan = resolve(policy, folder)
    plan.work_out()
    return plan, Identifier(plan, earlier)


async def take_apart(plan: Plan, tenants: dict[str, Tenant]) -> None:
    """Break the cycles of a plan that nothing uses, since the collector no longer sees them, and free it slowly."""
    for backend in plan.backends:
        backend.members.clear()
        backend.batch_mates.clear()
    plan.policy.tenants.clear()
    async for names in in_slices(list(plan.tenants)):
        for name in names:
            tenants.pop(name, None)
            del plan.tenants[name]
