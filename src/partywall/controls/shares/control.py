"""The gateway's side of shares: give each request its stamp, and serve a share only while it is in force."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.shares.canary import COMPLETIONS, check_numerics, check_shares
from partywall.controls.shares.connection import share_seal
from partywall.controls.shares.core import constants
from partywall.controls.shares.core.prices import share_slip_bits
from partywall.controls.shares.core.spacing import Lateness, Spacer
from partywall.controls.shares.core.table import POOL, divide
from partywall.controls.shares.link import NoProof, ShareLink
from partywall.controls.shares.metrics import report
from partywall.controls.shares.own_requests import fetch_canary, probe_engine
from partywall.controls.shares.playout import Playout
from partywall.controls.shares.release import HeldRelease, Placement
from partywall.controls.shares.stamped import not_in_force, too_long
from partywall.errors import UserError
from partywall.gateway.control import Admission, Control, Services
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.ticket import Answer, Ticket
from partywall.gateway.metric import Metric
from partywall.gateway.refusal import Refusal, engine_down
from partywall.gateway.release.interface import Recipient, Release, Schedule
from partywall.net.clock import next_multiple, sleep_until
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.policy.schema import Ticks
from partywall.wire.fields.common import COMPILED

_BYTES_PER_MEGAPIXEL = 4e6


class Shares(Control):
    def __init__(self, engine: Engine, services: Services) -> None:
        super().__init__(engine, services)
        self.link = ShareLink(engine, services, self._count_events)
        self.playouts: dict[int, Playout] = {}
        self._spacers: defaultdict[str, Spacer] = defaultdict(Spacer)
        self.own_spacers: defaultdict[str, Spacer] = defaultdict(Spacer)
        """Each tenant has a spacer of its own for its large requests and those with images."""
        self._lateness: defaultdict[tuple[str, str], Lateness] = defaultdict(Lateness)

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        if plan.has_shares and not plan.table:
            raise UserError(f"the backend {plan.name} is not calibrated; run `partywall calibrate POLICY --write`")
        return plan.has_shares and bool(share_seal())

    def refusal(self, tenant: TenantPlan | None) -> Refusal | None:
        engine = self.engine
        if not engine.reachable or any(each.is_down and rank < engine.ranks for rank, each in self.playouts.items()):
            return engine_down()
        return not_in_force() if tenant and tenant.share != POOL and not self.link.serves(tenant.share) else None

    def admit(self, admission: Admission) -> None:
        engine, tenant = self.engine, admission.tenant
        ticks, tokens = engine.config.ticks, admission.demand.tokens
        assert ticks
        admission.refuse(("unbounded",), "is refused under shares: its work in a step cannot be counted")
        images, size = _count_images(admission, ticks), admission.demand.costs.size
        size -= sum(each.size for each in admission.media)
        if admission.rank is None:
            # Left to itself the engine would choose a rank by load.
            admission.rank = rank_of(salt_of(admission.secret, ("tenant", tenant.name)), engine.ranks)
        admission.is_public = tenant.share == POOL
        context = engine.context_tokens.get(admission.request["model"])
        # The API server would hold up every other request while it found this prompt too long.
        if context and admission.dialect.runs_model and size > constants.MOST_BYTES_PER_TOKEN * context:
            raise too_long(f"the model ({context} tokens)", did_no_work=True)
        has_grammar = not admission.features.keys().isdisjoint(COMPILED)
        playout, spacer = self._playout(admission.rank or 0), self._spacers[tenant.share]
        # A grammar that compiles slowly says nothing about other tenants' requests, and must not hold them up.
        lateness = self._lateness[tenant.share, tenant.name if has_grammar else ""]
        sender = salt_of(admission.secret, ("sender", tenant.name))[:12] if has_grammar else ""
        longest = min(filter(None, (context, self.longest_request(tenant))), default=0)
        verdict = engine.plan.verdict_seconds(longest if images else size, longest)
        most_tokens = min(tokens, context or tokens)
        place = Placement(self.link, playout, tenant, ticks, most_tokens, sender, spacer, lateness, verdict)
        admission.schedule = InShare(self, place, size, images * ticks.image_allowance, admission.schedule)

    def longest_request(self, tenant: TenantPlan) -> int | None:
        shares = (status.shares.get(tenant.share) for status in self.link.statuses)
        return min((share.largest for share in shares if share), default=None)

    def streams_seen_by(self, share: str, time: float) -> int:
        seen = {share} if self.engine.plan.has_a_tick else {share, POOL}
        return sum(self._spacers[each].streams_at(time) for each in seen)

    async def run(self) -> None:
        while not self.engine.first_model:
            await sleep_until(next_multiple(constants.POLL_SECONDS, 0.0))
        for rank in range(self.engine.ranks):
            await self._playout(rank).resume()
        await self.link.keep(partial(check_shares, self.engine, self.link))

    def follow(self, plan: BackendPlan, is_in_force: bool) -> bool:
        link = self.link
        if is_in_force:
            link.propose(plan)
            for playout in self.playouts.values():
                playout.follow(plan)
        if is_in_force or not plan.table:
            return True
        try:
            for status in link.statuses:
                divide(plan.table, status.whole)
        except ValueError as error:
            raise UserError(f"the backend {plan.name}: {error}") from None
        # Requests that have moved to the pool could not be taken back if the reload failed, so that waits for the swap.
        if not plan.member_names.isdisjoint(link.plan.shares.keys() - plan.shares):
            return True
        link.propose(plan)
        if link.settled.is_set() and link.statuses and link.problem:
            raise UserError(f"the backend {plan.name}: {link.problem}")
        return link.settled.is_set()

    async def check(self, sender: Sender, opening: bool) -> Finding:
        """Repeats the numerics probe under real traffic. A mismatch closes no route: it takes the passes apart."""
        if await self._is_agreed() and sender.dialect is COMPLETIONS and not opening:
            with contextlib.suppress(NoProof, Refusal):
                await check_numerics(self.engine, self.link)
        return Finding.PASSED

    async def fetch_own(self, ticket: Ticket) -> Answer | None:
        return await fetch_canary(self.link, ticket) if await self._is_agreed() else None

    def report(self, status: dict[str, object]) -> Iterator[Metric]:
        return report(self.link, self.playouts, status)

    async def _is_agreed(self) -> bool:
        """The first routes are checked only after the shares, so that their canaries can have stamps."""
        if not self.engine.open_routes:
            await self.link.settled.wait()
        return self.link.is_agreed

    def _playout(self, rank: int) -> Playout:
        if rank not in self.playouts:
            probe = partial(probe_engine, self.engine, self.link, rank)
            self.playouts[rank] = Playout(self.link, rank, self.services.timer, probe)
            self.playouts[rank].follow(self.engine.plan)
        return self.playouts[rank]

    def _count_events(self) -> None:
        for rank, status in enumerate(self.link.statuses):
            self._playout(rank).count(status.scheduler, status.stalls, status.misses)


def _count_images(admission: Admission, ticks: Ticks) -> float:
    """Count a request's images as largest images. A file with more bytes than one of those needs counts as more."""
    most = ticks.image_megapixels
    if not most:
        admission.refuse(
            ("media",), "is refused under shares until `partywall calibrate` has timed this model's images"
        )
    if any(each.megapixels is None for each in admission.media):
        admission.refuse(("media",), "must be an inline PNG, JPEG or WebP under shares, which price only those")
    if largest := max((each.megapixels or 0 for each in admission.media if (each.megapixels or 0) > most), default=0):
        message = f"an image has {largest:.1f} megapixels, and this engine takes at most {most:g}; scale it down"
        raise Refusal(413, "request_too_large", message)
    return sum(max(1, each.size / (_BYTES_PER_MEGAPIXEL * most)) for each in admission.media)


class InShare(Schedule):
    has_deadlines = True

    def __init__(self, shares: Shares, place: Placement, size: int, for_images: float, inner: Schedule) -> None:
        """`size` is the bytes of the request's text, and `for_images` is the further allowance for its images."""
        self._shares, self._place, self._size, self._for_images, self._inner = shares, place, size, for_images, inner
        self.worst_bits = share_slip_bits(place.most_tokens, bool(place.sender))

    async def wait(self, time: float) -> float:
        place, ticks, spacer = self._place, self._place.ticks, self._place.spacer
        streams, spacing = self._shares.streams_seen_by(place.tenant.share, time), ticks.spacing_for(self._size)
        if self._size > constants.USUAL_REQUEST_BYTES or self._for_images:
            spacer = self._shares.own_spacers[place.tenant.name]
            spacing = constants.LARGE_REQUEST_FACTOR * spacing + self._for_images
        time, backlog = spacer.take(time, spacing)
        await sleep_until(time)
        allowance = ticks.allowance_for(self._size, bool(place.sender), streams) + self._for_images
        self._allowance = backlog + allowance * place.lateness.factor(time)
        return time

    def start(self, to: Recipient, time: float) -> Release:
        shares, place = self._shares, self._place
        # Any of this may have changed while the request waited.
        if refusal := shares.refusal(place.tenant) or shares.engine.refusal(to.ticket.dialect.name):
            raise replace(refusal, was_sent=False)
        return HeldRelease(to, place, self._inner, time, time + self._allowance)
