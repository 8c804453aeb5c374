"""What each screen ruled out, and the size of a leak in a secret of many levels."""

from statistics import fmean, median
from typing import Literal

import numpy as np

from partywall.audit.record.trials import SCREEN_TRIALS, Record, Setup, Trial
from partywall.audit.verdict import phrases
from partywall.audit.verdict.controls import Tally
from partywall.audit.verdict.findings import ChannelFinding, ShapeFinding
from partywall.leakage import LevelsTest, exposure
from partywall.leakage.thresholds import best_accuracy

_MOST_RECORDED_ROWS = 2000
_EVIDENCE_POINTS = 240


def judge_shape(finding: ChannelFinding, setup: Setup | None, trials: list[Trial], record: Record) -> ShapeFinding:
    name, stopped = finding.name, record.stops.get(finding.name)
    if not (setup and trials):
        cause = stopped or "the audit ended first"
        state: Literal["not_tried", "open"] = "not_tried" if name in record.left_out else "open"
        return ShapeFinding(name, setup.shape if setup else "", state, 0, f"Nothing was ruled out: {cause}.")
    if finding.verdict == "leak":
        return ShapeFinding(name, setup.shape, "leak", len(trials), "It leaks.", sent=setup.sent)
    if finding.evidence[-1][1] > -np.log2(finding.alpha) / 4:
        more = "Record more trials" if record.run.imported else "Audit again"
        advice = f"Nothing was ruled out: there are signs of a leak. {more}."
        return ShapeFinding(name, setup.shape, "open", len(trials), advice)
    tally = Tally(setup, record.run.settings)
    for trial in trials:
        tally.add(trial)
    if doubt := tally.doubt():
        return ShapeFinding(name, setup.shape, "open", len(trials), f"Nothing was ruled out. {' '.join(doubt)}")
    # The bound needs a number of trials that does not depend on what they showed.
    first = trials[: _MOST_RECORDED_ROWS if record.run.imported else SCREEN_TRIALS]
    columns = (np.array([trial.observation.get(key) for trial in first], dtype=float) for key in setup.observables)
    accuracy = best_accuracy(columns, np.array([trial.secret for trial in first], dtype=float))
    if accuracy == 1 or (len(trials) < SCREEN_TRIALS and record.offered and "cap" not in (stopped or "")):
        return ShapeFinding(name, setup.shape, "open", len(trials), "Nothing was ruled out: too few trials ran.")
    ruled_out = f"No threshold on one observable guesses the secret more than {accuracy:.0%} of the time."
    return ShapeFinding(name, setup.shape, "screened", len(trials), ruled_out, accuracy, setup.sent)


def judge_levels(setup: Setup, record: Record, found_by: ChannelFinding) -> ChannelFinding | None:
    """Returns None unless the sizing shows a leak. It runs only after a leak was found, so it adds no false alarm."""
    settings, trials = record.run.settings, record.trials[setup.experiment]
    test = LevelsTest(setup.observables, setup.levels, found_by.alpha)
    for trial in trials:
        test.add(trial.observation, trial.secret)
    if test.detected_at is None:
        return None
    bits, seconds = test.bits(), [trial.seconds for trial in trials if trial.seconds and trial.served] or [1.0]
    question, evidence = phrases.question(setup.question, record.run), np.cumsum(test.scores)
    rate = settings.query_rate or 1 / fmean(seconds)
    most = max(bits.estimate, found_by.bits.estimate)
    return ChannelFinding(
        channel=found_by.channel,
        variant=setup.experiment.partition("/")[2],
        verdict="leak",
        trials=test.trials,
        detected_at=test.detected_at,
        bits=bits,
        summary=f"One query tells about {bits.estimate:.1f} bits of {question}, mostly by {test.strongest()}.",
        remedy=found_by.remedy,
        alpha=found_by.alpha,
        question=question,
        observer=setup.observer,
        served=sum(trial.served for trial in trials),
        prompt_tokens=setup.prompt_tokens,
        median_seconds=median(seconds),
        stopped=record.stops.get(setup.experiment),
        exposure=exposure(most, rate, secret_bits=settings.secret_bits, budget_bits=settings.budget_bits),
        evidence=[(i + 1, round(float(each), 3)) for i, each in enumerate(evidence)][:_EVIDENCE_POINTS],
        copies=setup.copies,
        levels=setup.levels,
    )
