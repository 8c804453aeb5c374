"""A route's health, and how each check changes it.

Invariants:
- Only an `open` route gets tenants' traffic, and only a passed check opens one.
- An open route closes on evidence of a leak, or when its engine may have been replaced by one that was never
  checked. A check that proves nothing, as on a busy engine, is no evidence.
- After a leak it takes three passes in a row, since checking until one passes would open a route by luck.
"""

from enum import Enum
from typing import Literal, NamedTuple

Health = Literal["unchecked", "open", "unproved", "not_served", "leaked", "passed_once", "passed_twice"]
Event = Literal["pass", "leak", "no_proof", "not_served"]


class Finding(Enum):
    PASSED = "passed"
    LEAKS = "a prompt was reused across partitions"
    LEAKS_WHEN_LARGE = "a large request was reused across partitions, although small ones were not"
    NO_REUSE = "a partition did not reuse its own prompt, so the check proves nothing"
    UNCLEAR = "a canary failed, or the timings were too noisy to tell a hit from a miss"
    NOT_SERVED = "the engine does not serve this route"

    @property
    def event(self) -> Event:
        if self in (Finding.LEAKS, Finding.LEAKS_WHEN_LARGE):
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
}
_AFTER_A_LEAK: dict[Event, Health] = dict.fromkeys(_NEVER_OPENED, "leaked")
TRANSITIONS: dict[Health, dict[Event, Health]] = {
    "unchecked": _NEVER_OPENED,
    "unproved": _NEVER_OPENED,
    "not_served": _NEVER_OPENED,
    "open": {"pass": "open", "leak": "leaked", "no_proof": "open", "not_served": "open"},
    "leaked": _AFTER_A_LEAK | {"pass": "passed_once"},
    "passed_once": _AFTER_A_LEAK | {"pass": "passed_twice"},
    "passed_twice": _AFTER_A_LEAK | {"pass": "open"},
}
