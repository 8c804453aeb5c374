"""Can a co-tenant tell when another tenant is active?"""

from partywall.audit.channels.batching import Batching
from partywall.audit.target.caller import TimedCall


class Arrival(Batching):
    channel = "arrival"
    question = "whether another tenant is active"
    arms = ("victim idle", "victim active")
    arms_end_alike = False

    def other_arm(self, offset: float) -> list[TimedCall]:
        return []
