"""Fit each request to its tenant's turn."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from partywall.controls.core.demand import Demand
from partywall.controls.core.prices import millibits
from partywall.controls.windows.canary import continues_chat
from partywall.controls.windows.continuation import fetch_in_segments, is_plain_text
from partywall.controls.windows.core.boundaries import overrun_bits
from partywall.controls.windows.core.calendar import Calendar
from partywall.controls.windows.gate import WindowGate
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.canary import Sender
from partywall.gateway.backend.health import Finding
from partywall.gateway.background import spawn
from partywall.gateway.control import Admission, Control, Services
from partywall.gateway.events import warn
from partywall.gateway.ledger.account import Account
from partywall.gateway.ledger.terms import overrun_account
from partywall.gateway.refusal import Refusal, invalid
from partywall.policy.plan import BackendPlan
from partywall.wire.routes import CHAT


class Windows(Control):
    def __init__(self, backend: Backend, services: Services) -> None:
        super().__init__(backend, services)
        plan, name = backend.plan, f"gate:{backend.name}"
        # While a reload is checked, the old backend and the new one must keep one calendar.
        if name not in services.lasting:
            calendar = Calendar(plan.turns, plan.guard, services.epoch)
            gate = WindowGate(plan.name, calendar, services.leases, *self._budget(plan))
            services.lasting[name] = gate, spawn(gate.keep())
        self._gate: WindowGate = services.lasting[name][0]
        backend.gate = self._gate
        self._continues_chat: dict[str, bool] = {}

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        return bool(plan.turns)

    def admit(self, admission: Admission) -> None:
        request, route, field = admission.request, admission.dialect.name, admission.dialect.limit_field
        resumes = route in self.backend.adapter.resumes and (
            route != "chat" or self._continues_chat.get(request["model"], False)
        )
        # Where the segments end depends on the engine's speed, which a paced tenant must not see.
        can_resume = (
            resumes
            and not (admission.tenant.paced or admission.has_bulk or admission.features)
            and is_plain_text(request)
        )
        asked_in = field if field in request else None
        admission.demand = fit_to_turn(admission.demand, self._gate.calendar, can_resume, asked_in)
        admission.resume = fetch_in_segments if admission.demand.resumable else None

    def follow(self, plan: BackendPlan) -> None:
        self._gate.budget, self._gate.price = self._budget(plan)

    async def check(self, sender: Sender, opening: bool) -> Finding:
        if opening and sender.dialect is CHAT and "chat" in self.backend.adapter.resumes:
            self._continues_chat[sender.model] = await continues_chat(self.backend, sender.model)
            if not self._continues_chat[sender.model]:
                cause = "the engine starts a new reply after an assistant's text, so a chat reply must fit one turn"
                warn("chat_not_resumed", backend=self.backend.name, cause=cause)
        return Finding.PASSED

    @staticmethod
    def metrics(controls: list["Windows"]) -> Iterator[Metric]:
        overruns = CounterMetricFamily("partywall_overruns", "Windows that ran over.", labels=["backend"])
        left = GaugeMetricFamily("partywall_overrun_allowance_remaining_bits", "A proved bound.", labels=["backend"])
        for control in controls:
            overruns.add_metric([control.backend.name], control._gate.overruns)
            left.add_metric([control.backend.name], control._gate.budget.remaining / 1000)
        yield from (overruns, left)

    def _budget(self, plan: BackendPlan) -> tuple[Account, int]:
        terms = overrun_account(plan)
        return self.services.ledger.account(terms), millibits(overrun_bits(plan.turns, terms.period))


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
