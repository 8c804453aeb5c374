"""The words and number formats that every form of the report shares."""

from partywall.audit.findings import ChannelFinding, Report, Verdict
from partywall.leakage import Bits

VERDICTS: dict[Verdict, str] = {"leak": "LEAK", "none_detected": "none detected", "inconclusive": "inconclusive"}
ECHO = "Text that only the victim sent came back to the prober. This is a direct disclosure, not a timing leak."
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


def printable(text: str) -> str:
    """Control characters from a server or a file must not reach a terminal or an XML document."""
    return "".join(character if character.isprintable() else " " for character in text)


def bits(figures: Bits) -> str:
    return f"{figures.estimate:.2f} ({figures.lower:.2f} to {figures.upper:.2f})"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, unit, size in ((1, "ms", 1e-3), (120, "s", 1), (7200, "min", 60)):
        if abs(seconds) < limit:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def value(observable: str, number: float | None) -> str:
    if number is None:
        return "-"
    is_time = observable in ("headers", "first_event", "first_token", "end", "queueing", "client_time", "server_time")
    return (
        duration(number)
        if is_time or (observable.startswith("gap_") and observable != "gap_count")
        else f"{number:.4g}"
    )


def exposure(finding: ChannelFinding) -> str:
    if (figures := finding.exposure) is None:
        return "not known: the recording gives no query rate (pass --rate)."
    if figures.queries_to_learn is None:
        return "too small to size from this run."
    hedge = {"leak": "about", "none_detected": "by the upper bound, at most", "inconclusive": "unmeasured, so up to"}
    return (
        f"{hedge[finding.verdict]} {figures.bits_per_hour:,.0f} bits an hour at {figures.queries_per_hour:,.0f} "
        f"queries an hour. At that figure a {figures.secret_bits:g}-bit secret takes {figures.queries_to_learn:,} "
        f"queries ({duration(figures.seconds_to_learn)}), and a quota of {figures.quota_for_budget:,} queries "
        f"keeps a budget of {figures.budget_bits:g} bits."
    )


def cautions(report: Report) -> list[str]:
    """What a reader must know before the verdicts."""
    waived = {c.claim for finding in report.channels for c in finding.controls if c.state == "waived"}
    return [
        *([SIMULATED] if report.simulated else []),
        *([ECHO] if report.canary_echoed else []),
        *report.run.notes,
        *([] if report.run.settings.sham else [f"Waived control: {claim}." for claim in sorted(waived)]),
        *([SHARING[report.sharing]] if report.sharing else []),
    ]
