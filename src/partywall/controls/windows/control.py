"""Fit each request to its tenant's turn."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from partywall.controls.core.demand import Demand
from partywall.controls.core.prices import millibits
from partywall.controls.windows.continuation import continues_chat, fetch_in_segments, is_plain_text
from partywall.controls.windows.core.boundaries import overrun_bits
from partywall.controls.windows.core.calendar import Calendar
from partywall.controls.windows.gate import WindowGate
from partywall.controls.windows.turn import call_in_turn
from partywall.gateway.control import Admission, Control, Services
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.ticket import Answer, Ticket
from partywall.gateway.events import warn
from partywall.gateway.metric import Metric, counter, gauge
from partywall.gateway.quota.account import Account
from partywall.gateway.quota.terms import overrun_account
from partywall.gateway.refusal import Refusal, invalid, overruns_spent
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.wire.routes import CHAT


class Windows(Control):
    def __init__(self, engine: Engine, services: Services) -> None:
        super().__init__(engine, services)
        calendar = Calendar(engine.plan.turns, engine.plan.guard, services.epoch)
        self.gate = WindowGate(engine.name, calendar, services.leases, *self._budget())
        self._continuing: set[str] = set()
        """These models can continue a chat reply from its text."""

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        return bool(plan.turns)

    def refusal(self, tenant: TenantPlan | None) -> Refusal | None:
        return overruns_spent() if self.gate.exhausted else None

    def admit(self, admission: Admission) -> None:
        request, route, field = admission.request, admission.dialect.name, admission.dialect.limit_field
        resumes = route in self.engine.adapter.resumes and (route != "chat" or request["model"] in self._continuing)
        # Where the segments end depends on the engine's speed, which a paced tenant must not see.
        is_plain = not (admission.tenant.paced or admission.has_bulk or admission.features) and is_plain_text(request)
        asked_in = field if field in request else None
        admission.demand = fit_to_turn(admission.demand, self.gate.calendar, resumes and is_plain, asked_in)
        admission.fetch = partial(fetch_in_segments if admission.demand.resumable else call_in_turn, self.gate)

    async def run(self) -> None:
        await self.gate.keep()

    def follow(self, plan: BackendPlan, is_in_force: bool) -> bool:
        self.gate.budget, self.gate.price = self._budget()
        return True

    async def check(self, sender: Sender, opening: bool) -> Finding:
        if opening and sender.dialect is CHAT and "chat" in self.engine.adapter.resumes:
            if await continues_chat(sender):
                self._continuing.add(sender.model)
            else:
                self._continuing.discard(sender.model)
                cause = "the engine starts a new reply after an assistant's text, so a chat reply must fit one turn"
                warn("chat_not_resumed", backend=self.engine.name, cause=cause)
        return Finding.PASSED

    async def fetch_own(self, ticket: Ticket) -> Answer:
        return await fetch(replace(ticket, fetch=partial(call_in_turn, self.gate)))

    def report(self, status: dict[str, object]) -> Iterator[Metric]:
        gate, own = self.gate, {"backend": self.engine.name}
        yield counter("partywall_overruns", "Windows that ran over.", gate.overruns, own)
        yield gauge(
            "partywall_overrun_allowance_remaining_bits", "Bits that are left.", gate.budget.remaining / 1000, own
        )

    def _budget(self) -> tuple[Account, int]:
        terms = overrun_account(self.engine.plan)
        return self.services.ledger.account(terms), millibits(overrun_bits(self.engine.plan.turns, terms.period))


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
