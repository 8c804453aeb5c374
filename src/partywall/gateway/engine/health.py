"""A route's health, and how each check changes it.

Invariants:
- Only an `open` route gets tenants' traffic, and only a passed check opens one.
- An open route closes on evidence of a leak, when its engine may have been replaced by one that was never checked,
  or when its last pass has expired. One check that proves nothing, as on a busy engine, does not close it.
- After a leak it takes three passes in a row, since checking until one passes would open a route by luck.
"""

from enum import Enum
from typing import Literal, NamedTuple

Health = Literal["unchecked", "open", "unproved", "not_served", "leaked", "passed_once", "passed_twice"]
Event = Literal["pass", "leak", "no_proof", "not_served", "expiry"]


class Finding(Enum):
    PASSED = "passed"
    LEAKS = "a prompt was reused across partitions"
    LEAKS_WHEN_LARGE = "a large request was reused across partitions, although small ones were not"
    LEAKS_IN_A_TIER = "a prompt that had left the first cache tier was reused across partitions"
    TIER_UNCHECKED = "the engine has a second cache tier, and does not say how much the first one holds"
    FOLLOWS_PROMPTS = (
        "a router keeps each prompt on one replica, so a prompt's replica can show that it was sent before"
    )
    NO_REUSE = "a partition did not reuse its own prompt, so the check proves nothing"
    UNCLEAR = "a canary failed, or the timings were too noisy to tell a hit from a miss"
    NOT_SERVED = "the engine does not serve this route"

    @property
    def event(self) -> Event:
        if self in (Finding.LEAKS, Finding.LEAKS_WHEN_LARGE, Finding.LEAKS_IN_A_TIER, Finding.FOLLOWS_PROMPTS):
            return "leak"
        return "pass" if self is Finding.PASSED else "not_served" if self is Finding.NOT_SERVED else "no_proof"


class CheckSize(NamedTuple):
    """A smaller check can pass an engine on which this one finds a leak."""

    canary_kb: float
    replicas: int

    def covering(self, *others: "CheckSize") -> "CheckSize":
        return CheckSize(*map(max, self, self, *others))


_NEVER_OPENED: dict[Event, Health] = {
    "pass": "open",
    "leak": "leaked",
    "no_proof": "unproved",
    "not_served": "not_served",
    "expiry": "unproved",
}
_AFTER_A_LEAK: dict[Event, Health] = dict.fromkeys(_NEVER_OPENED, "leaked")
TRANSITIONS: dict[Health, dict[Event, Health]] = {
    "unchecked": _NEVER_OPENED,
    "unproved": _NEVER_OPENED,
    "not_served": _NEVER_OPENED,
    "open": {"pass": "open", "leak": "leaked", "no_proof": "open", "not_served": "open", "expiry": "unproved"},
    "leaked": _AFTER_A_LEAK | {"pass": "passed_once"},
    "passed_once": _AFTER_A_LEAK | {"pass": "passed_twice"},
    "passed_twice": _AFTER_A_LEAK | {"pass": "open"},
}
