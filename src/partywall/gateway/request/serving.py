"""One request, from its body to its settlement: admit it, schedule it, fetch its reply, and settle."""

import asyncio

from partywall.controls.core.ordering import Line, Place, burst_line
from partywall.gateway.backend.fetching import fetch
from partywall.gateway.backend.ticket import CallState, Progress, Ticket
from partywall.gateway.events import warn
from partywall.gateway.ledger.meter import Reservation
from partywall.gateway.ledger.settlement import Outcome
from partywall.gateway.refusal import Refusal, abandoned
from partywall.gateway.release.interface import Ending, Recipient, Release, Schedule
from partywall.gateway.request.admission import is_flagged, issue_ticket
from partywall.gateway.request.context import Context
from partywall.gateway.request.lifecycle import Lifecycle
from partywall.gateway.request.memory import Claim
from partywall.gateway.request.parsing import parse
from partywall.gateway.request.reloading import may_finish, may_start
from partywall.gateway.request.tenant import Tenant
from partywall.gateway.store.leases import Lease
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import Exchange
from partywall.wire.dialect import Dialect, Usage

DROPPED_HEADER = "x-partywall-dropped"
CAP_HEADER = "x-partywall-max-tokens"
# JSON can spend six bytes on one, and clients add white space and labels.
_ESCAPE_FACTOR, _LABEL_BYTES = 6, 8192
_UNCOUNTED_STREAM_BYTES = 64 << 10
_PROBING_SIGNALS_PER_LOG = 100
_CUT_SHORT = Ending(abandoned())


class Request(Progress):
    _ticket: Ticket | None = None
    _schedule: Schedule | None = None
    _reservation: Reservation | None = None
    _place: Place | None = None
    _lane: Lease | None = None
    _lane_start: float | None = None
    _release: Release | None = None
    _reply_bytes: Claim | None = None
    usage: Usage | None = None
    _ending: Ending | None = None
    _ended: asyncio.Future[None] | None = None
    _hung_up_at: float | None = None
    _has_arrived = _is_stale = False
    _streamed_bytes = _counted_bytes = 0

    def __init__(
        self, context: Context, exchange: Exchange, dialect: Dialect, tenant: Tenant, user: str, headers: dict[str, str]
    ) -> None:
        """`headers` are for any reply, and gain the names of unknown fields."""
        self._context, self._exchange, self._dialect = context, exchange, dialect
        self._tenant, self._user, self._state = tenant, user, tenant.state
        self._flagged = is_flagged(exchange.headers)
        self._headers, self._rng = headers, context.rng_for(tenant.plan.name)
        self._lifecycle = Lifecycle()
        self._request_bytes = Claim(self._state.request_bytes)

    async def serve(self) -> Refusal | None:
        """Returns the error that was sent, if any. A refusal that is raised has yet to be sent."""
        lifecycle = self._lifecycle
        self._state.in_flight += 1
        self._context.requests[self] = None
        self._exchange.on_hang_up = self._hang_up
        if self._exchange.hung_up:
            self._hang_up()
        try:
            with lifecycle:
                ticket, schedule, arrived = await self._admit()
                release = await self._start(ticket, schedule, arrived)
            await self._fetch(ticket, release)
            lifecycle.enter("releasing")
            if not self._ending:
                self._ended = asyncio.get_running_loop().create_future()
                with lifecycle:
                    await self._ended
        except Refusal:
            if not self._ending:
                raise
        finally:
            self._settle(_CUT_SHORT)
            lifecycle.enter("closed")
            self._release = self._exchange.on_hang_up = None
        return self._ending.refusal if self._ending else None

    async def _admit(self) -> tuple[Ticket, Schedule, float]:
        context, exchange = self._context, self._exchange
        limit = min(exchange.limit, _ESCAPE_FACTOR * self._tenant.plan.max_bytes + _LABEL_BYTES)
        await self._request_bytes.wait_for(await exchange.size(limit))
        body = await exchange.body(limit)
        self._request_bytes.resize(len(body))
        arrived, self._has_arrived = now(), True
        # Requests must reach the lanes in the order they came, or one could wait for another behind it.
        async with self._state.admission:
            coding = exchange.headers.get("content-encoding", "").lower()
            parsed, bulk = await parse(body, coding, limit, self._dialect, self._tenant.plan, context.offloader)
            del body
            if coding and not self._request_bytes.replace(parsed.size):
                self._lifecycle.abort("memory")
                self._lifecycle.stop_if_aborted()
            if parsed.dropped:
                self._headers[DROPPED_HEADER] = ", ".join(parsed.dropped)
                self._state.count_dropped(parsed.dropped)
            # The keys or the policy may have changed while the body was on its way.
            if self._is_stale:
                self._identify_again()
            tenant, time = self._tenant, context.epoch + arrived
            ticket, schedule = issue_ticket(
                context, tenant, self._user, self._flagged, self._dialect, parsed, bulk, time, self._rng
            )
            self._ticket, self._schedule = ticket, schedule
            self._watch_for_probing(ticket)
            charge = ticket.backend.plan.charge(tenant.plan)
            self._reservation = await tenant.meter.reserve(
                ticket.demand, parsed.choices, charge, time, schedule.worst_bits
            )
        return ticket, schedule, arrived

    def _identify_again(self) -> None:
        tenant, self._user = self._context.identify(self._exchange.headers)
        if tenant.state is not self._state or tenant.plan.field_rules != self._tenant.plan.field_rules:
            self._lifecycle.abort("reload")
            self._lifecycle.stop_if_aborted()
        self._tenant = tenant

    def _watch_for_probing(self, ticket: Ticket) -> None:
        state, prompt = self._state, ticket.request.get(ticket.dialect.prompt_field)
        if prompt and state.probes.looks_like_probing(prompt, ticket.demand.tokens):
            state.events["probing"] += 1
            if state.events["probing"] % _PROBING_SIGNALS_PER_LOG == 1:
                warn("probing_suspected", tenant=ticket.tenant)

    async def _start(self, ticket: Ticket, schedule: Schedule, arrived: float) -> Release:
        context, plan = self._context, self._tenant.plan
        timing, rng = plan.rules.timing, self._rng
        order, state = plan.rules.scheduling.ordering_leak_mitigation, self._state
        if order == "bursts":
            state.line = burst_line(state.line, arrived, timing.quantum)
        self._place = Place(state.line if order else Line(), arrived, timing.quantum)
        headers = self._headers | self._tenant.meter.headers(context.epoch + arrived)
        headers["x-request-id"] = ticket.heading.id
        if ticket.imposed_cap:
            headers[CAP_HEADER] = str(ticket.imposed_cap)
        self._lifecycle.enter("queued")
        self._lane, start = await context.lanes.take(plan, arrived, self._has_deadlines)
        self._lane_start = start
        if self._hung_up_at is not None and self._hung_up_at < start:
            raise abandoned()
        if timing.noise != "none":
            start += rng.uniform(0, timing.noise)
            await sleep_until(start)
        self._lifecycle.enter("waiting")
        if schedule.has_deadlines:
            start = self._lane_start = await schedule.wait(start, self._tenant.meter)
        recipient = Recipient(ticket, self._exchange.outlet, headers, self._place, self._settle, context.timer, rng)
        self._release = schedule.start(recipient, start)
        if self._hung_up_at is not None:
            self._pass_on_hang_up(self._hung_up_at)
        return self._release

    async def _fetch(self, ticket: Ticket, release: Release) -> None:
        try:
            with self._lifecycle:
                answer = await fetch(ticket, release, self)
        except Refusal as refusal:
            if refusal.code == "client_closed" and self._lifecycle.is_aborted_by("hang_up"):
                raise
            # The release keeps it, and its traceback would keep this request in a cycle.
            refusal.__traceback__ = refusal.__context__ = None
            release.fail(refusal)
        else:
            self.usage = answer.usage
            release.finish(answer)

    def _settle(self, ending: Ending) -> None:
        """Free all that the tenant can notice. The engine call may outlast this, if it cannot be stopped yet."""
        if self._ending:
            return
        self._ending, state = ending, self._state
        state.in_flight -= 1
        del self._context.requests[self]
        self._request_bytes.release()
        if self._reply_bytes:
            self._exchange.outlet.when_flushed(self._reply_bytes.release)
        if self._release:
            self._release.stop()
        if self._place:
            self._place.leave()
        if self._lane:
            scheduled_end = ending.scheduled_at or self._lane_start
            self._context.lanes.leave(self._lane, scheduled_end if self._has_deadlines else None)
        if not ending.on_time or (ending is _CUT_SHORT and self._release and self._has_deadlines):
            state.events["slips" if self._has_deadlines else "late"] += 1
        if self._reservation:
            self._reservation.settle(self._outcome(ending))
        self._lifecycle.abort("schedule_ended")
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def _outcome(self, ending: Ending) -> Outcome:
        # Whether a request with deadlines got as far as the engine can depend on others, so it is taken as yes.
        reached_engine = self._lifecycle.reached_engine or self._has_deadlines
        on_time = ending.on_time and ending.scheduled_at is not None
        return Outcome(self._release is not None, reached_engine, self.usage, ending.refusal, on_time)

    @property
    def _has_deadlines(self) -> bool:
        """Whether all that its tenant sees of it is by a schedule. Before it has a backend, whether it may be."""
        return self._schedule.has_deadlines if self._schedule else self._tenant.plan.may_have_deadlines

    def _hang_up(self) -> None:
        if not (self._has_arrived and self._has_deadlines):
            self._lifecycle.abort("hang_up")
            return
        # Stopping now would free the lane at a time that the engine or the store decides.
        self._hung_up_at = now()
        if self._release:
            self._pass_on_hang_up(self._hung_up_at)

    def _pass_on_hang_up(self, at: float) -> None:
        if not (self._has_deadlines and self._release and self._release.hang_up(at)):
            self._lifecycle.abort("hang_up")

    def reconsider(self) -> None:
        if not (ticket := self._ticket):
            self._is_stale = True
            return
        context, plan = self._context, self._tenant.plan
        if self._lifecycle.reached_engine:
            permitted = may_finish(context, ticket)
        else:
            permitted = may_start(context, ticket, plan, self._exchange.headers, self._user)
        if not permitted:
            self._lifecycle.abort("reload")

    def enter(self, state: CallState) -> None:
        self._lifecycle.enter(state)

    def overran(self) -> None:
        self._lifecycle.abort("overrun")

    def received(self, size: int, collected: bool) -> None:
        self._streamed_bytes += size
        if self._streamed_bytes - self._counted_bytes > _UNCOUNTED_STREAM_BYTES and self._release and not self._ending:
            self._counted_bytes = self._streamed_bytes
            held = self._streamed_bytes if collected or self._release.is_holding else self._exchange.outlet.unread
            self._reply_bytes = self._reply_bytes or Claim(self._state.reply_bytes)
            if not self._reply_bytes.resize(held):
                self._lifecycle.abort("memory")
        self._lifecycle.stop_if_aborted()

    async def make_room(self, size: int) -> None:
        # A reply that held its bytes while it waited for an earlier one could keep that one out for ever.
        while self._place and not self._place.may_start:
            changed = asyncio.Event()
            self._place.on_change = changed.set
            await changed.wait()
        claim = Claim(self._state.reply_bytes)
        await claim.wait_for(size)
        if self._ending:
            claim.release()
            raise abandoned()
        self._reply_bytes = claim
