"""Reach a backend's engine with no gateway in front, by the gateway's own upstream path, and make prompts for it."""

import contextlib
import random
import string
from collections.abc import AsyncIterator
from dataclasses import dataclass

from partywall.controls.shares.connection import ControlError, control_address
from partywall.errors import UserError
from partywall.gateway.backend.adapters import ADAPTERS
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.supervisor import Supervisor
from partywall.gateway.offload import InProcess
from partywall.gateway.refusal import Refusal
from partywall.gateway.store.leases import LocalLeases
from partywall.net.address import Address
from partywall.net.response import Transport
from partywall.policy.plan import BackendPlan
from partywall.wire.shape import Json
from partywall.wire.words import random_text

TEMPLATE_TOKENS = 64
"""Room for what a chat template adds to a prompt."""


@dataclass(frozen=True)
class Driver:
    plan: BackendPlan
    backend: Backend
    rng: random.Random
    dense: bool
    """Prompts have a token for nearly every byte, as one built to be expensive would. Otherwise they are prose."""

    @property
    def context(self) -> int | None:
        return self.backend.context_tokens.get(self.backend.first_model)

    def text(self, size: int, per_word: float) -> str:
        """`size` is in bytes or in tokens, and a word of prose takes `per_word` of them."""
        if self.dense:
            return "".join(self.rng.choices(string.digits, k=size))
        return random_text(self.rng, max(1, int(size / per_word)))


@contextlib.asynccontextmanager
async def driving(plan: BackendPlan, engine: Transport, rng: random.Random, dense: bool) -> AsyncIterator[Driver]:
    """Asks the engine what it is. Whatever the engine refuses becomes an error for the operator."""
    backend = Backend(plan, engine, LocalLeases(), InProcess())
    if problem := await Supervisor(backend).describe():
        raise UserError(f"the backend {plan.name}: {problem}")
    try:
        yield Driver(plan, backend, rng, dense)
    except (ControlError, Refusal) as error:
        raise UserError(f"the backend {plan.name}: {error}") from None


def require_permission(plan: BackendPlan, authorized: bool) -> None:
    Address.parse(plan.config.url).require_permission(authorized)
    if plan.has_shares:
        control_address(plan, 0).require_permission(authorized)


def to_the_cap(plan: BackendPlan) -> Json:
    """The field that makes a reply run to its `max_tokens`, if the engine has one."""
    engine = plan.config.engine
    return {} if engine == "openai" or "ignore_eos" in ADAPTERS[engine].unsupported else {"ignore_eos": True}
