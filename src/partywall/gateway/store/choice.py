"""Choose the store that a policy names."""

from partywall.errors import UserError
from partywall.gateway.environment import secret_from
from partywall.gateway.store.interface import Store
from partywall.gateway.store.sqlite import SqliteStore
from partywall.policy.plan import Plan
from partywall.policy.resolve import store_problem


def location(plan: Plan) -> str:
    setting = plan.policy.store
    where = setting if isinstance(setting, str) else secret_from(setting, "the store", folder=plan.folder)
    if problem := store_problem(where):
        raise UserError(f"the store {problem}")
    return where


def is_shared(plan: Plan) -> bool:
    return "://" in location(plan)


def store_for(plan: Plan) -> Store:
    if is_shared(plan):
        from partywall.gateway.store.valkey import ValkeyStore

        return ValkeyStore(location(plan))
    return SqliteStore(plan.folder / location(plan))
