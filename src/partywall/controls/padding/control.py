"""Pad the replies of a sensitive tenant, and those that are flagged. Pacing is padding with deadlines."""

import math

from partywall.controls.pacing.core.pacer import Pacer, Unpaced
from partywall.controls.pacing.core.prices import slip_bits
from partywall.controls.pacing.core.timetable import Timetable
from partywall.controls.padding.buffer import ReplyBuffer, buffer_for
from partywall.controls.padding.release import PaddedRelease
from partywall.controls.windows.core.calendar import Calendar
from partywall.gateway.control import Admission, Control
from partywall.gateway.release.interface import Recipient, Release, Schedule


class Padding(Control):
    def admit(self, admission: Admission) -> None:
        plan = self.engine.plan
        if admission.features and plan.masked and not plan.dedicated:
            problem = "is refused under windows and pacing: its size does not bound its cost"
            admission.refuse(("media", "grammar", "unbounded"), problem)
        if admission.tenant.padded or admission.flagged:
            calendar = Calendar(plan.turns, plan.guard, self.services.epoch) if plan.turns else None
            admission.schedule = Padded(admission, calendar)


class Padded(Schedule):
    def __init__(self, admission: Admission, calendar: Calendar | None) -> None:
        self._tenant, self._calendar = admission.tenant, calendar
        self._timing, self.has_deadlines = self._tenant.rules.timing, self._tenant.paced
        self.worst_bits = slip_bits(self._timing, admission.demand.tokens) if self.has_deadlines else 0.0

    def start(self, to: Recipient, time: float) -> Release:
        ticket, timing = to.ticket, self._timing
        if not self._tenant.pads_to_deadline:
            # Until its first frame, a stream can still have the status of an engine's refusal.
            return self._unpaced(to, time, math.ceil(timing.first_token / timing.quantum))
        timetable, buffer = Timetable(ticket.demand, time, self._calendar), buffer_for(ticket, timing.bytes_per_token)
        pacer = Pacer(timetable, buffer, timing.quantum, streamed=ticket.streamed, strict=self.has_deadlines)
        return PaddedRelease(to, timing, timetable.first, buffer, pacer, hides_errors=self.has_deadlines)

    def start_behind_a_hold(self, to: Recipient, first: float) -> Release:
        return self._unpaced(to, first, 0)

    def _unpaced(self, to: Recipient, first: float, patience: int) -> Release:
        """Returns a release in which each frame carries whatever has been added by then."""
        buffer = ReplyBuffer(to.ticket.dialect, to.ticket.heading, None)
        return PaddedRelease(to, self._timing, first, buffer, Unpaced(buffer, to.ticket.streamed, patience))
