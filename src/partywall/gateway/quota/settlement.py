"""What a request owes, from how it ended.

Invariant: whatever is not shown to have cost less than its reservation keeps all of it.
"""

from msgspec import Struct

from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import Charge
from partywall.wire.dialect import Usage

_ON_TIME = millibits(ON_TIME_BITS)


class Outcome(Struct, frozen=True):
    """An outcome holds only what the tenant was shown: its balances must not tell it more than its reply did."""

    started: bool
    """This is true if the request got a lane and its release was started."""
    reached_engine: bool = False
    usage: Usage | None = None
    refusal: Refusal | None = None
    on_time: bool = False
    slip_bits: float = 0.0
    """This is the price of the request's slip, or 0 if that is not known."""


def owed(outcome: Outcome, charge: Charge) -> dict[str, int]:
    """Returns what the request owes to each account. An account that is left out keeps the whole reservation."""
    if not outcome.started:
        return {"tokens": 0, "leakage": 0}
    amounts = {}
    if not outcome.reached_engine or (outcome.refusal and outcome.refusal.did_no_work):
        amounts["tokens"] = 0
    elif outcome.usage and not outcome.refusal:
        # The counts of a reply that broke off are only those of its beginning.
        amounts["tokens"] = outcome.usage.prompt + outcome.usage.output
    if charge == "slips" and (outcome.on_time or outcome.slip_bits):
        amounts["leakage"] = _ON_TIME if outcome.on_time else millibits(outcome.slip_bits)
    return amounts
