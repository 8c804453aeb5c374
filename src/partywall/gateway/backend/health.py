"""A route's standing, and all that can change it.

Invariants:
- Only an `open` route gets tenants' traffic, and only a passed check opens one.
- An open route closes on evidence of a leak, or when its engine may have been replaced by one that was never
  checked. A check that proves nothing, as on a busy engine, is no evidence.
- After a leak it takes three passes in a row, since checking until one passes would open a route by luck.
"""

from enum import Enum
from typing import Literal

Standing = Literal["unchecked", "open", "unproved", "not_served", "leaked", "passed_once", "passed_twice"]
Event = Literal["pass", "leak", "no_proof", "not_served", "restart"]


class Finding(Enum):
    PASSED = "passed"
    LEAKS = "a prompt was reused across partitions"
    LEAKS_WHEN_LARGE = "a large request was reused across partitions, although small ones were not"
    NO_REUSE = "a partition did not reuse its own prompt, so the check proves nothing"
    UNCLEAR = "a canary failed, or the timings were too noisy to tell a hit from a miss"
    NOT_SERVED = "the engine does not serve this route"


EVENTS: dict[Finding, Event] = {
    Finding.PASSED: "pass",
    Finding.LEAKS: "leak",
    Finding.LEAKS_WHEN_LARGE: "leak",
    Finding.NO_REUSE: "no_proof",
    Finding.UNCLEAR: "no_proof",
    Finding.NOT_SERVED: "not_served",
}
_NEVER_OPENED: dict[Event, Standing] = {
    "pass": "open",
    "leak": "leaked",
    "no_proof": "unproved",
    "not_served": "not_served",
    "restart": "unchecked",
}
_AFTER_A_LEAK: dict[Event, Standing] = dict.fromkeys(_NEVER_OPENED, "leaked")
TRANSITIONS: dict[Standing, dict[Event, Standing]] = {
    "unchecked": _NEVER_OPENED,
    "unproved": _NEVER_OPENED,
    "not_served": _NEVER_OPENED,
    "open": {"pass": "open", "leak": "leaked", "no_proof": "open", "not_served": "open", "restart": "unchecked"},
    "leaked": _AFTER_A_LEAK | {"pass": "passed_once"},
    "passed_once": _AFTER_A_LEAK | {"pass": "passed_twice"},
    "passed_twice": _AFTER_A_LEAK | {"pass": "open"},
}


def has_leaked(standing: Standing) -> bool:
    return TRANSITIONS[standing]["restart"] == "leaked"
