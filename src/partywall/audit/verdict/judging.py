"""Turn a record into a report. `audit` and `analyze` both come through here, so they always agree."""

import dataclasses
import math
from collections.abc import Collection
from statistics import fmean, median

import numpy as np

from partywall.audit.channels import CHANNELS
from partywall.audit.record.derived import DIFFERENCES, NEXT_TRIAL, derive
from partywall.audit.record.trials import FORMAT, OWN_REUSE, Record, Run, Setup
from partywall.audit.settings import Settings
from partywall.audit.trial.observables import kind_of
from partywall.audit.verdict import phrases
from partywall.audit.verdict.conclusion import conclude, with_credentials_noted
from partywall.audit.verdict.controls import MIN_HELD_SHARE, Tally
from partywall.audit.verdict.findings import (
    ChannelFinding,
    Histogram,
    ObservableFinding,
    Report,
    RouteFinding,
    ShapeFinding,
    Verdict,
)
from partywall.audit.verdict.forecast import caps_that_would_do, hit_a_cap, is_out_of_time
from partywall.audit.verdict.shapes import judge_levels, judge_shape
from partywall.leakage import Bits, Exposure, Measurement, exposure, measure
from partywall.wire.engine_names import SIMULATED

_EVIDENCE_POINTS = 240
_HISTOGRAM_BINS = 32
# Beyond this the values hardly vary, and the ratio shows only the floor that was put under their spread.
_MOST_SEPARATION = 500
_KINDS = {
    "clock": "timing",
    "field": "a field of the reply",
    "order": "the order of replies",
    "size": "the sizes of writes",
    "text": "the reply's text",
}


def judge(record: Record) -> Report:
    run = with_credentials_noted(record.run)
    record = dataclasses.replace(record, run=run)
    channels = [_judge_experiment(record, name) for name in run.experiments if name not in record.left_out]
    leaks = {finding.name: finding for finding in channels if finding.verdict == "leak"}
    shapes, found = _judge_screens(record, leaks.keys())
    for name in run.sizings:
        channel, setup = name.partition("/")[0], record.setups.get(name)
        if setup and channel in leaks and (sized := judge_levels(setup, record, leaks[channel])):
            channels.insert(channels.index(leaks[channel]) + 1, sized)
    channels += found
    echoed = bool(record.surface and record.surface.echoed) or any(
        trial.echoed for trials in record.trials.values() for trial in trials
    )
    verdicts = {channel.verdict for channel in channels} | {"inconclusive" for each in shapes if each.state == "open"}
    overall: Verdict = (
        "leak" if echoed or "leak" in verdicts else "inconclusive" if "inconclusive" in verdicts else "none_detected"
    )
    tested = {channel.channel for channel in channels if channel.trials}
    routes = (
        [RouteFinding(r.path, r.shows, r.needs_key) for r in record.surface.open_routes] if record.surface else None
    )
    report = Report(
        format=FORMAT,
        verdict=overall,
        simulated=run.engine == SIMULATED,
        run=run,
        channels=channels,
        not_tested=[name for name in CHANNELS if name not in tested],
        open_routes=routes,
        canary_echoed=echoed,
        sharing=None if run.same_credentials else _sharing(channels[: len(channels) - len(found)]),
        shapes=shapes,
        offered=record.offered,
    )
    return conclude(report)


def _judge_screens(record: Record, leaking: Collection[str]) -> tuple[list[ShapeFinding], list[ChannelFinding]]:
    shapes, found = [], []
    for name in (*record.run.screens, *(name for name in record.run.experiments if name in record.left_out)):
        base, _, way = name.rpartition("/")
        own = record
        if way in (NEXT_TRIAL, DIFFERENCES):
            if base in leaking or not record.trials.get(base):
                continue
            setup, trials = derive(name, record.setups[base], record.trials[base])
            own = dataclasses.replace(record, setups={name: setup}, trials={name: trials})
        finding = _judge_experiment(own, name)
        shapes.append(judge_shape(finding, own.setups.get(name), own.trials.get(name, []), own))
        if finding.verdict == "leak":
            named = [_judge_experiment(own, each) for each, setup in own.setups.items() if setup.found_by == name]
            found += [each for each in named if each.verdict == "leak"] or [finding]
    return shapes, found


def _judge_experiment(record: Record, name: str) -> ChannelFinding:
    (channel, _, variant), alpha = name.partition("/"), record.run.alpha_of(name)
    stopped, trials = record.stops.get(name), record.trials.get(name)
    if not trials:
        summary = f"No trial ran: {stopped or 'the audit ended first'}."
        remedy = "Remove the cause for which no trial ran and audit again, or leave this channel out."
        if is_out_of_time(stopped or ""):
            remedy = _more_trials(record.run, None)
        return ChannelFinding(
            channel, variant, "inconclusive", 0, None, Bits(0, 0, 1), summary, remedy, alpha, stopped=stopped
        )
    setup, tally = record.setups[name], Tally(record.setups[name], record.run.settings)
    for trial in trials:
        tally.add(trial)
    secrets = [trial.secret for trial in trials]
    columns = {key: [trial.observation.get(key) for trial in trials] for key in setup.observables}
    arrays = {key: np.array(column, dtype=float) for key, column in columns.items()}
    result = measure(arrays, secrets, alpha, shuffled=record.run.imported, rehearsals=setup.rehearsals)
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
        question=phrases.question(setup.question, record.run),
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
        copies=setup.copies,
    )


def _decide(
    result: Measurement, observables: list[ObservableFinding], setup: Setup, tally: Tally, record: Record
) -> tuple[Verdict, str, str]:
    run = record.run
    if not result.randomised:
        reason = "The secrets are not in a random order, so drift could pass for a leak or hide one."
        return "inconclusive", reason, "Record again, choosing each trial's secret at random."
    if result.detected_at is not None:
        if run.settings.sham:
            summary = "The sham run leaked: the audit's own machine carries the secret to the prober."
            return "leak", summary, "Run the audit on a machine with idle cores, apart from the server."
        return "leak", _describe_leak(observables, setup, tally, run), setup.remedy
    resolved, caps = run.settings.is_resolved(result.bits), _caps(record, setup)
    if doubt := tally.doubt():
        reason, remedy = doubt
        if caps and not resolved:
            remedy += f" The run also stopped at a cap, so audit again with {caps}."
        return "inconclusive", reason, remedy
    if run.unread:
        reason = "No leak was seen, but part of the file could not be read, and a leak may be in that part."
        return "inconclusive", reason, "Correct the rows or columns that could not be read, and analyze it again."
    if not resolved:
        return "inconclusive", _describe_shortfall(result, run.settings), _more_trials(run, caps)
    bound, question = phrases.rounded_up(result.bits.upper), phrases.question(setup.question, run)
    summary = f"No leak was detected. No guessing rule that was tried learns more than {bound} bit a query"
    return "none_detected", f"{summary} about {question}.", ""


def _describe_leak(observables: list[ObservableFinding], setup: Setup, tally: Tally, run: Run) -> str:
    who, question = phrases.observer(setup.observer, run), phrases.question(setup.question, run)
    tellers = phrases.listed(f"{_KINDS[item.kind]} ({item.name})" for item in _one_of_each_kind(observables))
    summary = f"{who} can tell {question}. It is given away by {tellers}."
    summary += f" The shape that leaks is {setup.shape}." if setup.shape else ""
    if any(c.held < MIN_HELD_SHARE * c.judged and c.state == "failed" for c in tally.controls()):
        summary += " A control failed, so the leak may have another cause, and may be larger than measured."
    return summary


def _describe_shortfall(result: Measurement, settings: Settings) -> str:
    start = f"No leak was seen, but after {phrases.counted(result.trials, 'trial')}"
    if result.bits.upper > settings.resolution:
        bound = phrases.rounded_up(result.bits.upper)
        return f"{start} one of up to {bound} bit a query could remain. A pass needs {settings.resolution:g} or less."
    accuracy = math.ceil(50 * (1 + result.bits.advantage))
    return f"{start} a guessing rule could still be right up to {accuracy}% of the time, where chance is 50%."


def _caps(record: Record, setup: Setup) -> str | None:
    stopped, trials = record.stops.get(setup.experiment, ""), record.trials[setup.experiment]
    if not hit_a_cap(stopped):
        return None
    seconds = fmean(trial.seconds or 0 for trial in trials)
    return caps_that_would_do(record.run.settings, stopped, len(trials), seconds, setup.copies)


def _more_trials(run: Run, caps: str | None) -> str:
    coarser = "A higher `--resolution` needs fewer trials, and rules out less."
    if caps:
        return f"The run stopped at a cap. Audit again with {caps}. {coarser}"
    if run.settings.total_seconds:
        return f"Audit again with a larger `--total-seconds`, or with none. {coarser}"
    if run.imported:
        return f"Record more trials. {coarser}"
    return f"Audit again with `--resolution {run.settings.resolution:g}`, and let it finish. {coarser}"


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
            separation=item.separation if abs(item.separation or 0) < _MOST_SEPARATION else None,
        )
        # Observables that were always absent go last, however little the others told.
        for item in sorted(result.observables, key=lambda item: item.medians == (None, None))
    ]


def _exposure(record: Record, verdict: Verdict, bits: Bits, seconds: float | None) -> Exposure | None:
    """The bits per query are the estimate for a leak, the upper bound for a pass, and 1 if inconclusive."""
    settings = record.run.settings
    rate = settings.query_rate or (1 / seconds if seconds else None)
    if rate is None:
        return None
    per_query = bits.estimate if verdict == "leak" else bits.upper if verdict == "none_detected" else 1.0
    figures = exposure(per_query, rate, secret_bits=settings.secret_bits, budget_bits=settings.budget_bits)
    # A time to learn a secret, worked out from a bound, would read as an attack that was found.
    return figures if verdict == "leak" else dataclasses.replace(figures, queries_to_learn=None, seconds_to_learn=None)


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
