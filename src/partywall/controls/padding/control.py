"""Pad the replies of a sensitive tenant, and those that are flagged."""

from partywall.controls.pacing.core.pacer import Pacer, Unpaced
from partywall.controls.pacing.core.timetable import Timetable
from partywall.controls.padding.buffer import ReplyBuffer, buffer_for
from partywall.controls.padding.release import PaddedRelease
from partywall.gateway.control import Admission, Control
from partywall.gateway.release.interface import Recipient, Release, Schedule
from partywall.policy.plan import TenantPlan


class Padding(Control):
    def admit(self, admission: Admission) -> None:
        if admission.tenant.padded or admission.flagged:
            admission.schedule = Padded(admission.tenant)


class Padded(Schedule):
    def __init__(self, tenant: TenantPlan) -> None:
        self._timing = tenant.rules.timing

    def start(self, to: Recipient, time: float) -> Release:
        ticket, timing = to.ticket, self._timing
        if timing.pad_until == "reply":
            return self.start_behind_a_hold(to, time + timing.first_token)
        gate = ticket.backend.gate
        timetable = Timetable(ticket.demand, time, gate.calendar if gate else None)
        buffer = buffer_for(ticket, timing.bytes_per_token)
        pacer = Pacer(timetable, buffer, timing.quantum, streamed=ticket.streamed, strict=self.has_deadlines)
        return PaddedRelease(to, timing, timetable.first, buffer, pacer, hides_errors=self.has_deadlines)

    def start_behind_a_hold(self, to: Recipient, first: float) -> Release:
        """Each frame carries whatever has been added by then."""
        buffer = ReplyBuffer(to.ticket.dialect, to.ticket.heading, None)
        return PaddedRelease(to, self._timing, first, buffer, Unpaced(buffer, streamed=to.ticket.streamed))
