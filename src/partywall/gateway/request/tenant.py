"""A tenant's own state in this process. No other tenant's request reads or changes any of it."""

import asyncio
import hashlib
from collections import Counter

from partywall.controls.core.ordering import Line
from partywall.gateway.engine.ticket import Ticket
from partywall.gateway.events import warn
from partywall.gateway.metric import Durations
from partywall.gateway.quota.meter import Meter
from partywall.gateway.replica import Replica
from partywall.gateway.request.memory import ByteLimit, CommonPool
from partywall.gateway.request.probing import ProbeWatch
from partywall.gateway.request.unmetered import ReplyRate
from partywall.policy.plan import TenantPlan
from partywall.wire.dialect import Usage

_MOST_FIELD_NAMES, _PROBING_SIGNALS_PER_LOG = 16, 100
_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 51.2, 102.4)


class TenantState:
    """This state outlives a reload."""

    def __init__(self, requests: CommonPool, replies: CommonPool) -> None:
        self.admission = asyncio.Lock()
        self.line = Line()
        self.probes = ProbeWatch()
        self.request_bytes, self.reply_bytes = ByteLimit(requests), ByteLimit(replies)
        self.unmetered = ReplyRate()
        self.in_flight = 0
        self.replies: Counter[str] = Counter()
        """This counts replies by outcome, which is `ok` or the refusal's code."""
        self.events: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.loads: Counter[str] = Counter()
        """For a sensitive tenant, this counts its own requests in flight on each engine."""
        self.tokens: Counter[str] = Counter()
        self.times: tuple[Durations, Durations] | None = None
        """These histograms measure from a request's arrival to its reply's start, and to its end."""

    def count_reply(self, usage: Usage, first: float, whole: float) -> None:
        self.tokens["prompt"] += usage.prompt
        self.tokens["output"] += usage.output
        self.times = self.times or (Durations(_SECONDS), Durations(_SECONDS))
        self.times[0].observe(first)
        self.times[1].observe(whole)

    def watch_for_probing(self, ticket: Ticket) -> None:
        prompt = ticket.request.get(ticket.dialect.prompt_field)
        if prompt and self.probes.looks_like_probing(prompt, ticket.demand.tokens):
            self.events["probing"] += 1
            if self.events["probing"] % _PROBING_SIGNALS_PER_LOG == 1:
                warn("probing_suspected", tenant=ticket.tenant)

    def count_dropped(self, fields: list[str]) -> None:
        """The client chooses the field names, so only a limited number are kept."""
        for name in fields:
            self.dropped[name if name in self.dropped or len(self.dropped) < _MOST_FIELD_NAMES else "(other)"] += 1


class Tenant:
    __slots__ = ("meter", "plan", "replicas", "state")

    def __init__(self, plan: TenantPlan, state: TenantState, meter: Meter, replicas: dict[str, Replica]) -> None:
        self.plan, self.state, self.meter = plan, state, meter
        # Rendezvous order: it depends on names alone, and stays the order of a tenant under windows or pacing.
        names = (backend.name for backend in plan.backends)
        ordered = sorted(names, key=lambda name: hashlib.sha256(f"{name}/{plan.name}".encode()).digest())
        self.replicas = [replicas[name] for name in ordered]
