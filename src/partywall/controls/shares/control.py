"""The gateway's side of shares: give each request its stamp, and serve a share only while it is in force."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial

from prometheus_client.metrics_core import Metric

from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.shares import metrics
from partywall.controls.shares.canary import check_numerics, check_shares
from partywall.controls.shares.connection import share_seal
from partywall.controls.shares.core.messages import Status, microseconds
from partywall.controls.shares.core.prices import share_slip_bits
from partywall.controls.shares.core.spacing import Lateness, Spacer
from partywall.controls.shares.core.table import POOL, divide
from partywall.controls.shares.levels import Levels, levels_of
from partywall.controls.shares.link import NoProof, ShareLink
from partywall.controls.shares.numerics import COMPLETIONS
from partywall.controls.shares.own_requests import fetch_canary, probe_engine
from partywall.controls.shares.relay import Relay, engine_down
from partywall.controls.shares.release import HeldRelease, Terms
from partywall.controls.shares.stamped import not_in_force
from partywall.errors import UserError
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.canary import Sender
from partywall.gateway.backend.health import Finding
from partywall.gateway.backend.ticket import Answer, Ticket
from partywall.gateway.background import all_of
from partywall.gateway.control import Admission, Control, Services
from partywall.gateway.refusal import Refusal
from partywall.gateway.release.interface import Recipient, Release, Schedule
from partywall.net.clock import sleep_until
from partywall.policy.plan import BackendPlan, TenantPlan

_COMPILED = ("tools", "structured_output", "grammar")
_DESCRIBED_POLL_SECONDS = 0.25


class Shares(Control):
    def __init__(self, backend: Backend, services: Services) -> None:
        super().__init__(backend, services)
        connect, epoch = services.connect_control, services.epoch
        self.link = ShareLink(backend.plan, connect, share_seal(), epoch, self._levels, self._take_statuses)
        self.relays: dict[int, Relay] = {}
        self._spacers: defaultdict[str, Spacer] = defaultdict(Spacer)
        self._lateness: defaultdict[tuple[str, str], Lateness] = defaultdict(Lateness)

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        if plan.has_shares and not plan.table:
            raise UserError(f"the backend {plan.name} has no `ticks` yet; run `partywall calibrate POLICY --write`")
        return plan.has_shares

    def refusal(self, tenant: TenantPlan) -> Refusal | None:
        if not self.backend.reachable or any(relay.is_down for relay in self.relays.values()):
            return engine_down()
        return None if tenant.share == POOL or self.link.serves(tenant.share) else not_in_force()

    def admit(self, admission: Admission) -> None:
        backend, tenant, tokens = self.backend, admission.tenant, admission.demand.tokens
        admission.refuse(("media", "unbounded"), "is refused under shares: its work in a step cannot be counted")
        if admission.rank is None:
            # Left to itself the engine would choose a rank by load.
            admission.rank = rank_of(salt_of(admission.secret, ("tenant", tenant.name)), backend.ranks)
        admission.is_public = tenant.share == POOL
        most_tokens = min(tokens, backend.context_tokens.get(admission.request["model"], tokens))
        has_grammar = not admission.features.keys().isdisjoint(_COMPILED)
        assert backend.config.ticks
        relay, spacer = self._relay(admission.rank or 0), self._spacers[tenant.share]
        # A grammar that compiles slowly says nothing about other tenants' requests, and must not hold them up.
        lateness, ticks = self._lateness[tenant.share, tenant.name if has_grammar else ""], backend.config.ticks
        terms = Terms(self.link, relay, tenant, ticks, most_tokens, has_grammar, spacer, lateness)
        admission.schedule = InShare(self, terms, admission.demand.costs.size, admission.schedule)

    def streams_seen_by(self, share: str, time: float) -> int:
        seen = {share} if self.backend.plan.has_a_tick else {share, POOL}
        return sum(self._spacers[each].streams_at(time) for each in seen)

    async def keep(self) -> None:
        while not self.backend.first_model:
            await asyncio.sleep(_DESCRIBED_POLL_SECONDS)
        await all_of(self._relay(rank).resume() for rank in range(self.backend.ranks))
        await self.link.keep(lambda: self.backend.ranks, partial(check_shares, self.backend, self.link))

    async def take_policy(self, plan: BackendPlan) -> None:
        link = self.link
        assert plan.table
        try:
            for status in link.statuses:
                divide(plan.table, status.whole)
        except ValueError as error:
            raise UserError(f"the backend {plan.name}: {error}") from None
        # Requests that have moved to the pool could not be taken back if the reload failed, so that waits for `follow`.
        if link.plan is not plan and plan.member_names.isdisjoint(link.plan.shares.keys() - plan.shares):
            link.propose(plan)
            await self.settle()
            if link.statuses and link.problem:
                raise UserError(f"the backend {plan.name}: {link.problem}")

    def follow(self, plan: BackendPlan) -> None:
        if self.link.plan is not plan:
            self.link.propose(plan)
        for rank, relay in self.relays.items():
            self._set_terms(rank, relay)

    async def settle(self) -> None:
        await self.link.settled.wait()

    async def check(self, sender: Sender, opening: bool) -> Finding:
        """Repeats the numerics probe under real traffic. A mismatch closes no route: it takes the passes apart."""
        if sender.dialect is COMPLETIONS and not opening and self.link.is_agreed:
            with contextlib.suppress(NoProof, Refusal):
                await check_numerics(self.backend, self.link)
        return Finding.PASSED

    def canary_fetcher(self) -> Callable[[Ticket], Awaitable[Answer]] | None:
        return partial(fetch_canary, self.link) if self.link.is_agreed else None

    def status(self) -> dict[str, object]:
        return metrics.status_of(self.link, self.relays)

    @staticmethod
    def metrics(controls: list["Shares"]) -> Iterator[Metric]:
        return metrics.of_shares([(control.link, control.relays) for control in controls])

    def _relay(self, rank: int) -> Relay:
        if not (relay := self.relays.get(rank)):
            probe = partial(probe_engine, self.backend, self.link, rank)
            relay = self.relays[rank] = Relay(
                self.link, rank, self._levels(rank, self.backend.plan), self.services.timer, probe
            )
            self._set_terms(rank, relay)
        return relay

    def _levels(self, rank: int, plan: BackendPlan) -> Levels:
        return levels_of(plan, rank, self.services)

    def _set_terms(self, rank: int, relay: Relay) -> None:
        assert self.backend.config.ticks
        relay.levels = self._levels(rank, self.backend.plan)
        relay.barrier.hold, relay.barrier.level = microseconds(self.backend.config.ticks.holds[1]), relay.levels.pauses

    def _take_statuses(self, statuses: list[Status]) -> None:
        for rank, status in enumerate(statuses):
            self._relay(rank).count(status.scheduler, status.stalls, status.misses)


class InShare(Schedule):
    has_deadlines = True

    def __init__(self, shares: Shares, terms: Terms, size: int, inner: Schedule) -> None:
        self._shares, self._terms, self._size, self._inner = shares, terms, size, inner
        self.worst_bits = share_slip_bits(terms.most_tokens, terms.has_grammar)

    async def wait(self, time: float) -> float:
        terms = self._terms
        streams = self._shares.streams_seen_by(terms.tenant.share, time)
        allowance = terms.ticks.allowance_for(self._size, terms.has_grammar, streams)
        time, backlog = terms.spacer.take(time, terms.ticks.spacing_for(self._size))
        await sleep_until(time)
        self._allowance = backlog + allowance * terms.lateness.factor(time)
        return time

    def start(self, to: Recipient, time: float) -> Release:
        shares, terms = self._shares, self._terms
        # Any of this may have changed while the request waited.
        if refusal := shares.refusal(terms.tenant) or shares.backend.refusal(to.ticket.dialect.name):
            raise replace(refusal, was_sent=False)
        return HeldRelease(to, terms, self._inner, time, time + self._allowance)
