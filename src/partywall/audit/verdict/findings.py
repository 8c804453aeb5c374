"""The shape of `report.json`. Its JSON Schema is generated from these types."""

from typing import Literal

import msgspec

from partywall.audit.record.trials import Offered, OpenRoute, Run
from partywall.leakage import Bits, Exposure

Verdict = Literal["leak", "none_detected", "inconclusive"]
Severity = Literal["critical", "high", "medium", "low", "unknown", "none"]
EXIT_STATUS: dict[Verdict, int] = {"none_detected": 0, "leak": 1, "inconclusive": 3}


class ObservableFinding(msgspec.Struct, frozen=True):
    """One observable by itself. Pairs are indexed by the secret, and times are in seconds."""

    name: str
    kind: str
    bits: float
    share: float
    """Its bits over the channel's. Shares overlap: two observables can each tell everything."""
    leaks_alone: bool
    medians: tuple[float | None, float | None]
    auc: float | None
    separation: float | None
    """None where the values vary too little for the ratio to mean anything."""


class ControlFinding(msgspec.Struct, frozen=True):
    name: str
    claim: str
    held: int
    judged: int
    state: Literal["passed", "failed", "waived"]


class Histogram(msgspec.Struct, frozen=True):
    observable: str
    edges: list[float]
    counts: tuple[list[int], list[int]]


class ChannelFinding(msgspec.Struct, frozen=True):
    """One experiment. `variant` tells several on one channel apart."""

    channel: str
    variant: str
    verdict: Verdict
    trials: int
    detected_at: int | None
    bits: Bits
    summary: str
    remedy: str
    alpha: float
    question: str = ""
    observer: str = ""
    arms: tuple[str, str] = ("0", "1")
    served: int = 0
    prompt_tokens: int | None = None
    median_seconds: float | None = None
    stopped: str | None = None
    controls: list[ControlFinding] = []
    observables: list[ObservableFinding] = []
    exposure: Exposure | None = None
    """Arithmetic on the bits, never an extraction. Only a leak has the queries and seconds to learn a secret."""
    evidence: list[tuple[int, float]] = []
    """(trial, log2 of the wealth), thinned."""
    histogram: Histogram | None = None
    notes: list[str] = []
    severity: Severity = "unknown"
    copies: int = 1
    """How many times one party sent each request, so as to reach the other's replica."""
    these_keys_only: bool = False
    """Nothing was detected, but nothing shows that the two keys met on one engine."""
    levels: int = 2
    """Of its secret. With more than 2, `bits.upper` is only the secret's own size."""

    @property
    def name(self) -> str:
        return f"{self.channel}/{self.variant}" if self.variant else self.channel


class ShapeFinding(msgspec.Struct, frozen=True):
    """One screen. One that found a leak is also among the report's channels."""

    name: str
    shape: str
    state: Literal["leak", "screened", "not_tried", "open"]
    """`open` forbids a pass: the screen was cut short, or ended with signs of a leak."""
    trials: int
    ruled_out: str
    accuracy: float | None = None
    """At 95%, no threshold on one observable is right more often."""
    sent: list[str] = []
    """The routes, models and features of its requests."""


class RouteFinding(OpenRoute, frozen=True):
    """A route meant for operators that the prober reached. It does not change the verdict."""

    severity: Severity = "unknown"


class Fix(msgspec.Struct, frozen=True):
    """One thing to do, with the names of the findings that call for it and the worst of their severities."""

    severity: Severity
    action: str
    findings: list[str]


class Report(msgspec.Struct, frozen=True):
    """The result of an audit."""

    format: int
    verdict: Verdict
    simulated: bool
    run: Run
    channels: list[ChannelFinding]
    not_tested: list[str]
    open_routes: list[RouteFinding] | None
    """None if the surface was not checked."""
    canary_echoed: bool
    sharing: str | None
    """With a peer key, the widest scope in which the cache was shared: user, organisation or everyone."""
    summary: str = ""
    severity: Severity = "unknown"
    """The worst of all findings, open routes included."""
    fixes: list[Fix] = []
    """Worst first."""
    limits: list[str] = []
    """What was not tested, in sentences."""
    shapes: list[ShapeFinding] = []
    offered: Offered | None = None
    """None if the server was not asked."""
