"""`report.prom`: the verdicts in Prometheus's text format, for node_exporter's textfile collector."""

from datetime import datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from partywall.audit.verdict.findings import Report
from partywall.audit.verdict.severity import SCALE
from partywall.report import wording


def write_metrics(path: Path, report: Report) -> None:
    """The file is replaced in one step, so a scrape never sees half of it."""
    registry, target = CollectorRegistry(), wording.printable(report.run.target)

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"partywall_audit_{name}", meaning, ["target", *labels], registry=registry)

    overall = gauge("verdict", "1 for the verdict of the whole run, else 0.", "verdict")
    for verdict in wording.VERDICTS:
        overall.labels(target, verdict).set(verdict == report.verdict)

    each = gauge("experiment_verdict", "1 for the experiment's verdict, else 0.", "experiment", "verdict")
    bits = gauge("leakage", "Bits a query: the estimate, and its 95% bounds.", "experiment", "bound")
    advantage = gauge("advantage", "The 95% bound on how far a guessing rule beats chance.", "experiment")
    for finding in report.channels:
        name = wording.printable(finding.name)
        for verdict in wording.VERDICTS:
            each.labels(target, name, verdict).set(verdict == finding.verdict)
        if not finding.trials:
            continue
        bits.labels(target, name, "estimate").set(finding.bits.estimate)
        bits.labels(target, name, "lower").set(finding.bits.lower)
        bits.labels(target, name, "upper").set(finding.bits.upper)
        advantage.labels(target, name).set(finding.bits.advantage)

    if report.open_routes is not None:
        routes = gauge("open_routes", "Routes for operators that the prober reached.", "rating")
        for level in [level for level in SCALE if level not in ("unknown", "none")]:
            routes.labels(target, level).set(sum(route.severity == level for route in report.open_routes))

    started = gauge("started_timestamp_seconds", "When the trials began, or 0 if unknown. Never when they were judged.")
    started.labels(target).set(_started(report))
    write_to_textfile(str(path), registry)


def _started(report: Report) -> float:
    # A sham run did not look at the server, so it must not pass for a fresh result.
    if report.run.settings.sham:
        return 0
    try:
        return datetime.fromisoformat(report.run.started).timestamp()
    except ValueError:
        return 0
