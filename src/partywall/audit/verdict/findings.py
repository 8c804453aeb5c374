"""The shape of `report.json`. Its JSON Schema is generated from these types."""

from typing import Literal

import msgspec

from partywall.audit.record.trials import Offered, OpenRoute, Run
from partywall.leakage import Bits, Exposure

Verdict = Literal["leak", "none_detected", "inconclusive"]
Severity = Literal["critical", "high", "medium", "low", "unknown", "none"]
EXIT_STATUS: dict[Verdict, int] = {"none_detected": 0, "leak": 1, "inconclusive": 3}


class ObservableFinding(msgspec.Struct, frozen=True):
    """These figures judge one observable by itself. Pairs are indexed by the secret, and times are in seconds."""

    name: str
    kind: str
    bits: float
    share: float
    """The share is the observable's bits over the channel's. Shares overlap: two observables can each tell all."""
    leaks_alone: bool
    medians: tuple[float | None, float | None]
    auc: float | None
    separation: float | None
    """The separation is None where the values vary too little for the ratio to mean anything."""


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
    """This is the result of one experiment. `variant` tells apart several experiments on one channel."""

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
    """The exposure is computed from the bits; nothing was extracted. Only a leak has the `*_to_learn` figures."""
    evidence: list[tuple[int, float]] = []
    """Each point is a trial's number and log2 of the test's wealth after it. A long run keeps only some points."""
    histogram: Histogram | None = None
    notes: list[str] = []
    severity: Severity = "unknown"
    copies: int = 1
    """One party sent this many copies of each request, so as to reach the other's replica."""
    these_keys_only: bool = False
    """If set, no leak was detected, but nothing shows that the two keys met on one engine."""
    levels: int = 2
    """The secret has this many possible values. With more than 2, `bits.upper` is only the secret's own size."""

    @property
    def name(self) -> str:
        return f"{self.channel}/{self.variant}" if self.variant else self.channel


class ShapeFinding(msgspec.Struct, frozen=True):
    """This is the result of one screen. A screen that found a leak is also among the report's channels."""

    name: str
    shape: str
    state: Literal["leak", "screened", "not_tried", "open"]
    """`open` forbids a pass: the screen was cut short, or ended with signs of a leak."""
    trials: int
    ruled_out: str
    accuracy: float | None = None
    """With 95% confidence, no threshold on one observable guesses the secret more often than this."""
    sent: list[str] = []
    """The screen's requests used these routes, models and features."""


class RouteFinding(OpenRoute, frozen=True):
    """The prober reached this route, which is meant for operators. It does not change the verdict."""

    severity: Severity = "unknown"


class Fix(msgspec.Struct, frozen=True):
    """A fix is one action, with the names of the findings that call for it and the worst of their severities."""

    severity: Severity
    action: str
    findings: list[str]


class Report(msgspec.Struct, frozen=True):
    format: int
    verdict: Verdict
    simulated: bool
    run: Run
    channels: list[ChannelFinding]
    not_tested: list[str]
    open_routes: list[RouteFinding] | None
    """This is None if the server's routes were not checked."""
    canary_echoed: bool
    sharing: str | None
    """With a peer key, this is the widest scope in which the cache was shared: user, organisation or everyone."""
    summary: str = ""
    severity: Severity = "unknown"
    """This is the worst severity of all findings, open routes included."""
    fixes: list[Fix] = []
    """Fixes are listed worst first."""
    limits: list[str] = []
    """Each sentence names something that was not tested."""
    shapes: list[ShapeFinding] = []
    offered: Offered | None = None
    """This is None if the server was not asked what it offers."""
