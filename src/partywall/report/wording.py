"""The words and number formats that every form of the report shares."""

from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import ChannelFinding, Report, RouteFinding, Verdict
from partywall.leakage import Bits

VERDICTS: dict[Verdict, str] = {"leak": "LEAK", "none_detected": "none detected", "inconclusive": "inconclusive"}
SIMULATED = "SIMULATED engine: these figures say nothing about a real one."
SHARING = {
    "user": "The cache is reused within one user only.",
    "organisation": "The cache is shared within an organisation; no sharing was detected beyond it.",
    "everyone": "The cache is shared across organisations.",
}
REFERENCES = {
    "CWE-208: Observable Timing Discrepancy": "https://cwe.mitre.org/data/definitions/208.html",
    "CWE-385: Covert Timing Channel": "https://cwe.mitre.org/data/definitions/385.html",
    "CVE-2025-46570: prefix-cache timing in vLLM": "https://www.cve.org/CVERecord?id=CVE-2025-46570",
    "OWASP AISVS 5.3.1 and 11.2.2": "https://github.com/OWASP/AISVS",
}
_TIMES = {
    "headers",
    "first_event",
    "first_token",
    "end",
    "queueing",
    "client_time",
    "server_time",
    "bystander_first_token",
    "bystander_end",
    "bystander_mean_end",
    "gap",
}


def printable(text: str) -> str:
    """Control characters from a server or a file must not reach a terminal or an XML document."""
    return "".join(character if character.isprintable() else " " for character in text)


def bits(figures: Bits) -> str:
    lower, upper = phrases.rounded_down(figures.lower), phrases.rounded_up(figures.upper)
    return f"{phrases.nearest(figures.estimate)} ({lower} to {upper})"


def figures(finding: ChannelFinding) -> str:
    return bits(finding.bits) if finding.trials else "not measured"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, unit, size in ((0.9995, "ms", 1e-3), (120, "s", 1), (7200, "min", 60)):
        if abs(seconds) < limit:
            return f"{round(seconds / size, 3):.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def value(observable: str, number: float | None) -> str:
    if number is None:
        return "-"
    observable = observable.partition(" #")[0].removeprefix("slowest_").removeprefix("mean_")
    if observable in _TIMES or (observable.startswith("gap_") and observable != "gap_count"):
        return duration(number)
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"


def details(finding: ChannelFinding) -> list[str]:
    """Returns the sentences that follow a finding's summary."""
    sentences = [phrases.KEYS_ONLY] if finding.these_keys_only else []
    if finding.copies > 1:
        sentences.append(f"Requests were sent {finding.copies} times, so that the two keys met on a replica.")
    return sentences + finding.notes


def route(found: RouteFinding) -> str:
    return f"{found.path} is open to {'any tenant' if found.needs_key else 'callers with no key'}: {found.shows}."


def exposure(finding: ChannelFinding, report: Report) -> str | None:
    """Describe what a finding would reveal at the query rate. Returns None where any figure would mislead."""
    if finding.verdict == "inconclusive" or report.run.settings.sham:
        return None
    figures = finding.exposure
    if finding.verdict == "none_detected":
        return "none was found. The upper bound is the limit of what this run could see, not a measured leak."
    cases, question = ("two", "yes/no question") if finding.levels == 2 else (finding.levels, "question of that kind")
    shown = f"the audit told {cases} prepared cases apart, and extracted no secret."
    if figures is None:
        return f"{shown} To scale that to a query rate, pass `--rate`."
    if figures.queries_to_learn is None:
        return f"{shown} The leak is too small to size from this run."
    text = (
        f"{shown} If every query asked a new and useful {question}, {figures.queries_per_hour:,.0f} queries "
        f"an hour would yield about {figures.bits_per_hour:,.0f} bits, and a quota of {figures.quota_for_budget:,} "
        f"queries would cut that to about {figures.budget_bits:g} bits."
    )
    if finding.severity == "high":
        text += (
            f" A {figures.secret_bits:g}-bit secret would then need {figures.queries_to_learn:,} queries; "
            "an observer who must guess exact text needs far more."
        )
    return f"{text} This is arithmetic, not a demonstrated attack."


def cautions(report: Report) -> list[str]:
    waived = {c.claim for finding in report.channels for c in finding.controls if c.state == "waived"}
    return [
        *([SIMULATED] if report.simulated else []),
        *report.run.notes,
        *(f"Not read: {sentence}" for sentence in report.run.unread),
        *(
            []
            if report.run.settings.sham
            else [f"This control was waived, so a pass does not depend on it: {claim}." for claim in sorted(waived)]
        ),
        *([SHARING[report.sharing]] if report.sharing else []),
    ]
