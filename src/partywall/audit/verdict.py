"""From a record to a report. `audit` and `analyze` both come through here, so they always agree."""

from statistics import fmean, median

import numpy as np

from partywall.audit.channels import CHANNELS
from partywall.audit.controls import MIN_HELD_SHARE, Tally
from partywall.audit.findings import ChannelFinding, Histogram, ObservableFinding, Report, Verdict
from partywall.audit.observables import kind_of
from partywall.audit.record import FORMAT, OWN_REUSE, Record, Setup
from partywall.leakage import Bits, Exposure, Measurement, exposure, measure
from partywall.wire.engine_names import SIMULATED

_EVIDENCE_POINTS = 240
_HISTOGRAM_BINS = 32


def judge(record: Record) -> Report:
    run = record.run
    share = run.settings.alpha / len(run.experiments)
    channels = [_judge_experiment(record, name, share) for name in run.experiments]
    echoed = bool(record.surface and record.surface.echoed) or any(
        trial.echoed for trials in record.trials.values() for trial in trials
    )
    verdicts = {channel.verdict for channel in channels}
    overall: Verdict = (
        "leak" if echoed or "leak" in verdicts else "inconclusive" if "inconclusive" in verdicts else "none_detected"
    )
    tested = {channel.channel for channel in channels if channel.trials}
    return Report(
        format=FORMAT,
        verdict=overall,
        simulated=run.engine == SIMULATED,
        run=run,
        channels=channels,
        not_tested=[name for name in CHANNELS if name not in tested],
        open_routes=record.surface.open_routes if record.surface else None,
        canary_echoed=echoed,
        sharing=_sharing(channels),
    )


def _judge_experiment(record: Record, name: str, alpha: float) -> ChannelFinding:
    channel, _, variant = name.partition("/")
    stopped, trials = record.stops.get(name), record.trials.get(name)
    if not trials:
        summary = f"No trial ran: {stopped or 'the audit ended first'}."
        remedy = "Put that right and audit again, or leave this channel out."
        return ChannelFinding(channel, variant, "inconclusive", 0, None, Bits(0, 0, 1), summary, remedy, alpha)
    setup, tally = record.setups[name], Tally(record.setups[name], record.run.settings)
    for trial in trials:
        tally.add(trial)
    secrets = [trial.secret for trial in trials]
    columns = {key: [trial.observation.get(key) for trial in trials] for key in setup.observables}
    arrays = {key: np.array(column, dtype=float) for key, column in columns.items()}
    result = measure(arrays, secrets, alpha, shuffled=record.run.imported)
    observables = _observables(result)
    verdict, summary, remedy = _decide(result, observables, setup, tally, record)
    durations = [trial.seconds for trial in trials if trial.seconds and trial.served]
    seconds = median(durations) if durations else None
    # Where nothing stands out, the plain latency is the most telling picture.
    usual = (key for key in ("first_token", "gap_mean", "end") if key in arrays and np.isfinite(arrays[key]).any())
    shown = observables[0].name if verdict == "leak" else next(usual, observables[0].name)
    step = -(-result.trials // _EVIDENCE_POINTS)
    return ChannelFinding(
        channel=channel,
        variant=variant,
        verdict=verdict,
        trials=result.trials,
        detected_at=result.detected_at if verdict == "leak" else None,
        bits=result.bits if result.randomised else Bits(0, 0, 1),
        summary=summary,
        remedy=remedy,
        alpha=alpha,
        question=setup.question,
        observer=setup.observer,
        arms=setup.arms,
        served=tally.served,
        prompt_tokens=setup.prompt_tokens,
        median_seconds=seconds,
        stopped=stopped,
        controls=tally.controls(),
        observables=observables,
        exposure=_exposure(record, verdict, result.bits, fmean(durations) if durations else None),
        evidence=[(i + 1, round(result.evidence[i], 3)) for i in range(result.trials - 1, -1, -step)][::-1],
        histogram=_histogram(shown, arrays[shown], np.array(secrets)),
        notes=setup.notes,
    )


def _decide(
    result: Measurement, observables: list[ObservableFinding], setup: Setup, tally: Tally, record: Record
) -> tuple[Verdict, str, str]:
    settings, upper = record.run.settings, result.bits.upper
    if not result.randomised:
        reason = "The secrets are not in a random order, so drift could pass for a leak or hide one."
        return "inconclusive", reason, "Record again, choosing each trial's secret at random."
    if result.detected_at is not None:
        if settings.sham:
            summary = "The sham run leaked: the audit's own machine carries the secret to the prober."
            return "leak", summary, "Run the audit on a machine with idle cores, apart from the server."
        tellers = [f"{item.name} ({item.kind})" for item in _one_of_each_kind(observables)]
        summary = f"A {setup.observer} can tell {setup.question}. Given away by: {', '.join(tellers)}."
        if any(
            control.held < MIN_HELD_SHARE * control.judged and control.state == "failed" for control in tally.controls()
        ):
            summary += " A control failed, so the cause may be another, and the size too low."
        return "leak", summary, setup.remedy
    if doubt := tally.doubt():
        return "inconclusive", *doubt
    if upper > settings.resolution:
        reason = f"No leak was seen, but {result.trials} trials only rule out more than {upper:.2f} bit a query."
        return (
            "inconclusive",
            reason,
            f"Run more trials to reach {settings.resolution:g} bit, or raise --resolution.",
        )
    summary = f"No rule that was tried learns more than {upper:.2f} bit a query about {setup.question}."
    return "none_detected", summary, ""


def _one_of_each_kind(observables: list[ObservableFinding]) -> list[ObservableFinding]:
    best: dict[str, ObservableFinding] = {}
    for item in observables:
        if item.leaks_alone:
            best.setdefault(item.kind, item)
    return list(best.values()) or observables[:1]


def _observables(result: Measurement) -> list[ObservableFinding]:
    total = result.bits.estimate
    return [
        ObservableFinding(
            name=item.name,
            kind=kind_of(item.name),
            bits=item.bits,
            share=min(1.0, item.bits / total) if total and result.detected_at else 0.0,
            leaks_alone=result.detected_at is not None and item.evidence >= result.threshold,
            medians=item.medians,
            auc=item.auc,
            separation=item.separation,
        )
        # Those that were never there go last, however little the others told.
        for item in sorted(result.observables, key=lambda item: item.medians == (None, None))
    ]


def _exposure(record: Record, verdict: Verdict, bits: Bits, seconds: float | None) -> Exposure | None:
    """From the estimate for a leak, and from the upper bound otherwise."""
    settings = record.run.settings
    rate = settings.query_rate or (1 / seconds if seconds else None)
    if rate is None:
        return None
    per_query = bits.estimate if verdict == "leak" else bits.upper if verdict == "none_detected" else 1.0
    return exposure(per_query, rate, secret_bits=settings.secret_bits, budget_bits=settings.budget_bits)


def _histogram(name: str, values: np.ndarray, secrets: np.ndarray) -> Histogram | None:
    present = np.isfinite(values)
    if not present.any():
        return None
    low, high = np.quantile(np.clip(values[present], -1e150, 1e150), [0.005, 0.99])
    margin = 0 if high - low > abs(high) * 1e-9 else max(abs(high), 1) / 2
    edges = np.linspace(low - margin, high + margin, _HISTOGRAM_BINS + 1)
    zero, one = (np.histogram(np.clip(values[present & (secrets == arm)], low, high), edges)[0] for arm in (0, 1))
    return Histogram(name, edges.tolist(), (zero.tolist(), one.tolist()))


def _sharing(channels: list[ChannelFinding]) -> str | None:
    caches = [finding for finding in channels if finding.channel == "cache"]
    peers = {finding.verdict for finding in caches if finding.variant.endswith("peer")}
    strangers = {finding.verdict for finding in caches if not finding.variant.endswith("peer")}
    if not peers:
        return None
    if "leak" in strangers:
        return "everyone"
    if "inconclusive" in strangers:
        return None
    if "leak" in peers:
        return "organisation"
    own_hits = any(c.name == OWN_REUSE and c.state == "passed" for finding in caches for c in finding.controls)
    return "user" if own_hits and "inconclusive" not in peers else None
