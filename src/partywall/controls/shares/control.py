"""The gateway's side of shares: give each request its stamp, and serve a share only while it is in force."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from prometheus_client.metrics_core import Metric

from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.shares import metrics
from partywall.controls.shares.canary import check_shares
from partywall.controls.shares.connection import share_seal
from partywall.controls.shares.core.table import POOL, divide
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.own_requests import fetch_canary
from partywall.controls.shares.release import InShare
from partywall.controls.shares.stamped import not_in_force
from partywall.errors import UserError
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.ticket import Answer, Ticket
from partywall.gateway.control import Admission, Control, Services
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import BackendPlan, TenantPlan

_COMPILED = ("tools", "structured_output", "grammar")
_DESCRIBED_POLL_SECONDS = 0.25


class Shares(Control):
    def __init__(self, backend: Backend, services: Services) -> None:
        super().__init__(backend, services)
        self.link = ShareLink(backend.plan, services.connect_control, share_seal(), services.epoch)

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        if plan.has_shares and not plan.table:
            raise UserError(f"the backend {plan.name} has no `ticks` yet; run `partywall calibrate POLICY --write`")
        return plan.has_shares

    def refusal(self, tenant: TenantPlan) -> Refusal | None:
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
        admission.schedule = InShare(
            self.link, tenant.share, backend.config.ticks, most_tokens, has_grammar, admission.schedule
        )

    async def keep(self) -> None:
        while not self.backend.first_model:
            await asyncio.sleep(_DESCRIBED_POLL_SECONDS)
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

    async def settle(self) -> None:
        await self.link.settled.wait()

    def canary_fetcher(self) -> Callable[[Ticket], Awaitable[Answer]] | None:
        return partial(fetch_canary, self.link) if self.link.is_agreed else None

    @staticmethod
    def metrics(controls: list["Shares"]) -> Iterator[Metric]:
        return metrics.of_links([control.link for control in controls])
