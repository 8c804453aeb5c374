"""One request, from its body to its settlement: admit it, queue it, route it, run it, and settle."""

import asyncio
import contextlib
import hmac
from collections import Counter
from dataclasses import replace

from partywall.controls.core.ordering import Line, Place, burst_line
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.ticket import CallState, Progress, Ticket
from partywall.gateway.quota.meter import Reservation
from partywall.gateway.quota.settlement import Outcome
from partywall.gateway.refusal import Refusal, abandoned, unreachable
from partywall.gateway.release.interface import Ending, Recipient, Release, Schedule
from partywall.gateway.release.pings import PingedOutlet
from partywall.gateway.request.admission import Arrival, is_flagged, issue_ticket
from partywall.gateway.request.balancing import session_in
from partywall.gateway.request.context import Context
from partywall.gateway.request.lifecycle import Lifecycle
from partywall.gateway.request.memory import Claim
from partywall.gateway.request.parsing import largest_body, parse
from partywall.gateway.request.tenant import Tenant
from partywall.gateway.store.leases import Lease
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import Exchange
from partywall.wire.dialect import Dialect, Usage

DROPPED_HEADER = "x-partywall-dropped"
CAP_HEADER = "x-partywall-max-tokens"
_UNCOUNTED_STREAM_BYTES = 64 << 10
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
    _arrival: Arrival | None = None
    _pings: PingedOutlet | None = None
    _tried: tuple[Ticket, ...] = ()
    _loads: Counter[str] | None = None
    _arrived = _first_seconds = 0.0
    _has_arrived = _is_stale = _has_lost_its_backend = False
    _streamed_bytes = _counted_bytes = 0

    def __init__(
        self, context: Context, exchange: Exchange, dialect: Dialect, tenant: Tenant, user: str, headers: dict[str, str]
    ) -> None:
        """`headers` go on any reply, and the names of dropped fields are added to them."""
        self._context, self._exchange, self._dialect = context, exchange, dialect
        self._tenant, self._user, self._state = tenant, user, tenant.state
        self._flagged = is_flagged(exchange.headers)
        self._headers, self._rng = headers, context.rng_for(tenant.plan.name)
        self._lifecycle, self._epoch = Lifecycle(), context.services.epoch
        self._request_bytes = Claim(self._state.request_bytes)

    async def serve(self) -> Refusal | None:
        """Returns the error that was sent, if any. A refusal that is raised has yet to be sent."""
        lifecycle = self._lifecycle
        self._state.in_flight += 1
        self._context.requests[self] = self._reconsider
        self._exchange.on_hang_up = self._hang_up
        if self._exchange.hung_up:
            self._hang_up()
        try:
            with lifecycle:
                await self._admit()
                start = await self._queue()
            while await self._run(start):
                with lifecycle:
                    start = await self._route_again(start)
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
            self._release = self._exchange.on_hang_up = self._arrival = None
        return self._ending.refusal if self._ending else None

    async def _admit(self) -> None:
        context, exchange = self._context, self._exchange
        limit = min(exchange.limit, largest_body(self._tenant.plan))
        await self._request_bytes.wait_for(await exchange.size(limit))
        body = await exchange.body(limit)
        self._request_bytes.resize(len(body))
        self._arrived, self._has_arrived = now(), True
        # Requests must reach the lanes in the order they came, or one could wait for another behind it.
        async with self._state.admission:
            coding = exchange.headers.get("content-encoding", "").lower()
            parsed, bulk = await parse(
                body, coding, limit, self._dialect, self._tenant.plan, context.services.offloader
            )
            del body
            if coding and not self._request_bytes.replace(parsed.size):
                self._lifecycle.stop("memory")
            if parsed.dropped:
                self._headers[DROPPED_HEADER] = ", ".join(parsed.dropped)
                self._state.count_dropped(parsed.dropped)
            # The keys or the policy may have changed while the body was on its way.
            if self._is_stale:
                self._identify_again()
            time = self._epoch + self._arrived
            conversation = session_in(exchange.headers) or parsed.conversation
            # The digest is keyed, so that the log cannot confirm a guessed prompt, or show that two tenants share one.
            key = context.secret + self._tenant.plan.name.encode()
            self._conversation = hmac.digest(key, conversation, "sha256").hex()[:12]
            self._arrival = Arrival(
                self._user, self._flagged, self._dialect, parsed, bulk, time, self._rng, conversation
            )
            ticket, schedule = issue_ticket(context, self._tenant, self._arrival, ())
            self._state.watch_for_probing(ticket)
            await self._reserve(ticket, schedule)
        if ticket.streamed:
            pings = PingedOutlet(exchange.outlet, self._dialect, self._reply_headers, self._arrived)
            exchange.outlet = self._pings = pings

    async def _reserve(self, ticket: Ticket, schedule: Schedule) -> None:
        tenant, arrival = self._tenant, self._arrival
        assert arrival
        self._ticket, self._schedule, self._loads = ticket, schedule, self._context.loads_of(tenant)
        self._loads[ticket.plan.name] += 1
        charge = ticket.plan.charge(tenant.plan)
        # A request that has a lane must not wait, since those whose bits it needs may be waiting for that lane.
        worst = ticket.demand, arrival.parsed.choices, charge, arrival.time, schedule.worst_bits
        self._reservation = await tenant.meter.reserve(*worst, may_wait=not self._lane)

    def _leave_the_backend(self, ending: Ending) -> None:
        if self._ticket and self._loads is not None:
            self._loads[name := self._ticket.plan.name] -= 1
            if not self._loads[name]:
                del self._loads[name]
        if self._reservation:
            self._reservation.settle(self._outcome(ending))
        self._loads = self._reservation = None

    async def _route_again(self, start: float) -> float:
        """Move the request to another engine, keeping its lane and its place in line. Returns its new start."""
        if self._release:
            self._release.stop()
            self._lane_start = now()
        self._lifecycle.enter("waiting")
        self._lifecycle.reached_engine = self._has_lost_its_backend = False
        self._leave_the_backend(Ending(unreachable(), on_time=False))
        self._release = None
        if not self._same_caller(self._tried[-1]):
            self._lifecycle.stop("reload")
        if not (other := self._on_another_backend()):
            raise unreachable()
        await self._reserve(*other)
        return max(start, self._lane_start or start)

    def _identify_again(self) -> None:
        tenant, self._user = self._context.identify(self._exchange.headers)
        if tenant.state is not self._state or tenant.plan.field_rules != self._tenant.plan.field_rules:
            self._lifecycle.stop("reload")
        self._tenant = tenant

    async def _queue(self) -> float:
        """Wait for a lane, and return the time from which the request may start."""
        context, plan, arrived = self._context, self._tenant.plan, self._arrived
        timing, rng = plan.rules.timing, self._rng
        order, state = plan.rules.scheduling.ordering_leak_mitigation, self._state
        if order == "bursts":
            state.line = burst_line(state.line, arrived, timing.quantum)
        self._place = Place(state.line if order else Line(), arrived, timing.quantum)
        if self._ticket and self._ticket.streamed:
            self._place.on_start = self._note_start
        self._balances = self._tenant.meter.headers(self._epoch + arrived)
        self._lifecycle.enter("queued")
        admitted = max(arrived, self._tenant.meter.waited_until)
        self._lane, start = await context.lanes.take(plan, admitted, self._has_deadlines)
        self._lane_start = start
        if self._hung_up_at is not None and self._hung_up_at < start:
            raise abandoned()
        if timing.noise != "none":
            start += rng.uniform(0, timing.noise)
            await sleep_until(start)
        self._lifecycle.enter("waiting")
        return start

    def _note_start(self) -> None:
        self._first_seconds = now() - self._arrived

    def _reply_headers(self) -> dict[str, str]:
        assert self._ticket
        headers = self._headers | self._balances | {"x-request-id": self._ticket.heading.id}
        if self._ticket.imposed_cap:
            headers[CAP_HEADER] = str(self._ticket.imposed_cap)
        return headers

    async def _start(self, start: float) -> Release:
        timer, ticket, schedule, rng = self._context.services.timer, self._ticket, self._schedule, self._rng
        assert ticket and schedule and self._place
        headers = self._reply_headers()
        if schedule.has_deadlines:
            start = self._lane_start = await schedule.wait(start)
        recipient = Recipient(ticket, self._exchange.outlet, headers, self._place, self._settle, timer, rng)
        self._release = schedule.start(recipient, start)
        if self._hung_up_at is not None:
            self._pass_on_hang_up(self._hung_up_at)
        return self._release

    async def _run(self, start: float) -> bool:
        """Returns whether the request never reached its engine, and another backend can take it."""
        assert self._ticket
        try:
            with self._lifecycle:
                if self._has_lost_its_backend:
                    raise replace(unreachable(), was_sent=False)
                release = await self._start(start)
                self._lifecycle.stop_if_aborted()
                answer = await fetch(self._ticket, release, self)
        except Refusal as refusal:
            # Under windows or pacing a tenant's route is fixed, and so is a request's once it has its deadlines.
            is_fixed = self._tenant.plan.keeps_its_route or (self._release and self._has_deadlines)
            if not (refusal.was_sent or self._ending or is_fixed):
                self._tried += (self._ticket,)
                if self._on_another_backend():
                    return True
            if not self._release or (refusal.code == "client_closed" and self._lifecycle.is_aborted_by("hang_up")):
                raise
            # The release keeps the refusal, whose traceback would keep this request in a cycle.
            refusal.__traceback__ = refusal.__context__ = None
            self._release.fail(refusal)
        else:
            self.usage = answer.usage
            release.finish(answer)
        return False

    def _on_another_backend(self) -> tuple[Ticket, Schedule] | None:
        assert self._ticket and self._arrival
        with contextlib.suppress(Refusal):
            if tenant := self._same_caller(self._ticket):
                return issue_ticket(self._context, tenant, self._arrival, self._tried)
        return None

    def _same_caller(self, ticket: Ticket) -> Tenant | None:
        """Returns the current tenant if the policy would still admit the request in the same way, or else None."""
        with contextlib.suppress(Refusal):
            (tenant, user), admitted = self._context.identify(self._exchange.headers), self._tenant.plan
            if admitted.field_rules.unknown == "pass" != tenant.plan.field_rules.unknown:
                return None  # It may hold fields that are safe only on an engine that nobody shares.
            if (tenant.plan.name, user, tenant.plan.protection) == (admitted.name, self._user, admitted.protection):
                return tenant if ticket.heading.model in (tenant.plan.config.models or [ticket.heading.model]) else None
        return None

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
        if self._pings:
            self._pings.stop()
        if self._release:
            self._release.stop()
        if self._place:
            self._place.leave()
        if self._lane:
            # The lane's next request may have deadlines even if this one had none.
            end = (ending.scheduled_at or self._lane_start) if self._has_deadlines else now()
            self._context.lanes.leave(self._lane, end if self._tenant.plan.may_have_deadlines else None)
        if not ending.on_time or (ending is _CUT_SHORT and self._release and self._has_deadlines):
            state.events["slips" if self._has_deadlines else "late"] += 1
        if self.usage and not ending.refusal:
            seconds = now() - self._arrived
            state.count_reply(self.usage, self._first_seconds or seconds, seconds)
        self._leave_the_backend(ending)
        self._lifecycle.abort("schedule_ended")
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def _outcome(self, ending: Ending) -> Outcome:
        # Whether a request with deadlines got as far as the engine can depend on others, so assume that it did.
        reached_engine = self._lifecycle.reached_engine or self._has_deadlines
        on_time = ending.on_time and ending.scheduled_at is not None
        return Outcome(self._release is not None, reached_engine, self.usage, ending.refusal, on_time, ending.slip_bits)

    @property
    def _has_deadlines(self) -> bool:
        """Returns whether a schedule times all that the tenant sees. Before routing, it returns whether one may."""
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

    def describe(self) -> dict[str, object]:
        """Returns the request's fields for the access log."""
        if not (ticket := self._ticket):
            return {}
        slipped = bool(self._ending and not self._ending.on_time)
        line: dict[str, object] = {"id": ticket.heading.id, "backend": ticket.plan.name, "slipped": slipped}
        if self.usage:
            line |= {"arrived": round(self._epoch + self._arrived, 3), "seconds": round(now() - self._arrived, 3)}
            line |= {"prompt_tokens": self.usage.prompt, "output_tokens": self.usage.output}
            line |= {"conversation": self._conversation, "cached_tokens": self.usage.cached}
        return line

    def _reconsider(self) -> None:
        """Apply a reload. A running request goes on unless its tenant is gone or a neighbour is protected from it."""
        context, name = self._context, self._tenant.plan.name
        if not (ticket := self._ticket):
            self._is_stale = permitted = True
        elif self._lifecycle.reached_engine:
            same_engine = (each for each in context.plan.backends if each.address == ticket.plan.address)
            permitted = name in context.identifier.tenants and all(
                b.lets_finish(name, ticket.plan) for b in same_engine
            )
        elif tenant := self._same_caller(ticket):
            self._has_lost_its_backend = all(each.handling != ticket.plan.handling for each in tenant.plan.backends)
            can_move = self._lane_start is None and not self._tenant.plan.keeps_its_route
            permitted = can_move or not self._has_lost_its_backend
        else:
            permitted = False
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
