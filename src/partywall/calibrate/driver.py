"""Reach a backend's engine with no gateway in front, by the gateway's own upstream path, and make prompts for it."""

import contextlib
import random
import string
from collections.abc import AsyncIterator
from dataclasses import dataclass

from partywall.controls.shares.connection import ControlError
from partywall.errors import UserError
from partywall.gateway.engine.adapters import ADAPTERS
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.inspection import Misfit, inspect, list_models
from partywall.gateway.offload import InProcess
from partywall.gateway.refusal import Refusal
from partywall.gateway.store.leases import LocalLeases
from partywall.net.response import NetworkError, Transport
from partywall.policy.plan import BackendPlan
from partywall.wire.shape import Json
from partywall.wire.words import random_text

TEMPLATE_TOKENS = 64
"""A chat template is assumed to add at most this many tokens to a prompt."""


@dataclass(frozen=True)
class Driver:
    plan: BackendPlan
    engine: Engine
    rng: random.Random
    dense: bool
    """If true, prompts have a token for nearly every byte, as a hostile one would. Otherwise they are prose."""

    @property
    def context(self) -> int | None:
        return self.engine.context_tokens.get(self.engine.first_model)

    def text(self, size: int, per_word: float) -> str:
        """`size` is in bytes or in tokens, and a word of prose takes `per_word` of them."""
        if self.dense:
            return "".join(self.rng.choices(string.digits, k=size))
        return random_text(self.rng, max(1, int(size / per_word)))


@contextlib.asynccontextmanager
async def driving(plan: BackendPlan, transport: Transport, rng: random.Random, dense: bool) -> AsyncIterator[Driver]:
    """Inspect the backend's engine and yield its driver. An engine's refusal or failure becomes a `UserError`."""
    engine = Engine(plan, transport, LocalLeases(), InProcess())
    try:
        engine.models = await list_models(engine)
        await inspect(engine, engine.models)
        if plan.has_shares:
            # vLLM lists its adapters last, and a pass with an adapter is the slower one.
            engine.first_model = [*engine.models.values()][-1]
        yield Driver(plan, engine, rng, dense)
    except (ControlError, Refusal, NetworkError, Misfit) as error:
        raise UserError(f"the backend {plan.name}: {error}") from None


def require_permission(plan: BackendPlan, authorized: bool) -> None:
    plan.address.require_permission(authorized)
    if plan.has_shares:
        plan.control_address(0).require_permission(authorized)


def to_the_cap(plan: BackendPlan) -> Json:
    """Returns the field that makes a reply run to its `max_tokens`, if the engine has one."""
    engine = plan.config.engine
    return {} if engine == "openai" or "ignore_eos" in ADAPTERS[engine].unsupported else {"ignore_eos": True}
