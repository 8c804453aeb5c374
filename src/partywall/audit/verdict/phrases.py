"""Words and figures that the verdicts share with every form of the report."""

import math
from collections.abc import Iterable

from partywall.audit.record.trials import Run

ECHO_NAME = "canary-echo"
ECHO = "Text that only the victim sent came back to the prober. This is a direct disclosure, not a timing leak."
ECHO_REMEDY = (
    "Stop sharing this server between tenants until you know how the text crossed. "
    "Look at response caches, reused slots and routes that show prompts."
)
KEYS_ONLY = (
    "Nothing in this run shows that the two keys met on one engine. "
    "Routing may keep them apart, so the verdict covers these two keys only."
)
ONE_TENANT = (
    "The victim and the prober had the same key, or none. So this run shows what leaks between callers "
    "that the server cannot tell apart, and isolation between tenants was not tested."
)

TOPICS = {
    "cache": "whether another tenant sent a given prompt",
    "grammar": "whether another tenant used a given JSON schema or tool definition",
    "draft-pool": "whether a given text was generated for another tenant",
    "speculation": "how predictable an encrypted stream's text is",
    "token-length": "how long an encrypted stream's tokens are",
    "batching": "how long another tenant's request is",
    "arrival": "when another tenant is active",
    "numerics": "when another tenant is active, by rounding errors",
    "priority": "the priority of another tenant's requests",
    "ordering": "what the order of replies shows of another tenant's requests",
    "eviction": "whether another tenant filled the cache",
}
"""Each topic says what its channel could give away."""

_OBSERVERS = {"watcher": "A watcher of the encrypted traffic", "recorded observer": "Whoever sees the recorded values"}


def listed(items: Iterable[str], last_join: str = " and ") -> str:
    *most, last = items
    return f"{', '.join(most)}{last_join}{last}" if most else last


def some_of(items: list[str], most: int = 4) -> str:
    return listed(items if len(items) <= most else [*items[: most - 1], f"{len(items) - most + 1} more"])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nearest(bits: float) -> str:
    return f"{bits:.{_decimals(bits)}f}"


def rounded_up(bound: float) -> str:
    """An upper bound must never read tighter than it is."""
    decimals = _decimals(bound)
    # The inner rounding keeps 0.07, which a float holds as 0.07000000000000001, from becoming 0.071.
    return f"{math.ceil(round(bound * 10**decimals, 9)) / 10**decimals:.{decimals}f}"


def rounded_down(bound: float) -> str:
    decimals = _decimals(bound)
    return f"{math.floor(round(bound * 10**decimals, 9)) / 10**decimals:.{decimals}f}"


def _decimals(bits: float) -> int:
    return 3 if 0 < bits < 0.1 else 2


def observer(kind: str, run: Run) -> str:
    """Name who learns the secret, as the subject of a sentence."""
    if kind == "co-tenant":
        return "A caller with the same credentials" if run.same_credentials else "A co-tenant"
    return _OBSERVERS.get(kind, f"A {kind}")


def question(text: str, run: Run) -> str:
    return text.replace("another tenant", "another caller") if run.same_credentials else text
