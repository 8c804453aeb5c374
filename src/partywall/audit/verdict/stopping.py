"""When an experiment has had enough trials."""

import numpy as np

from partywall.audit.record.trials import SCREEN_TRIALS, Trial
from partywall.audit.settings import Settings
from partywall.audit.verdict.controls import Tally
from partywall.leakage import LevelsTest, SequentialTest
from partywall.leakage.thresholds import fewest_errors

Test = SequentialTest | LevelsTest
_SIZING_TRIALS = 80
_LONGEST_SCREEN = 10 * SCREEN_TRIALS
_TELLING_ERRORS, _MOST_TELLERS = 0.2, 3


def enough(test: Test, trials: list[Trial], tally: Tally, settings: Settings, is_full: bool) -> str | None:
    if isinstance(test, LevelsTest):
        return "the leak was sized" if test.trials >= _SIZING_TRIALS or test.evidence < 0 else None
    if not is_full:
        is_promising = test.detected_at is None and has_signs(test, trials) and test.trials < _LONGEST_SCREEN
        return None if is_promising else "the screen was over"
    bits = test.bits()
    if test.detected_at is not None:
        useful = bits.lower >= bits.estimate / 2 or bits.estimate - bits.lower <= settings.resolution / 4
        return "the leak was sized" if useful and bits.lower > 0 else None
    if test.evidence > test.threshold / 4:
        return None  # Something may be there: do not call it off now.
    if tally.hopeless():
        return "the control kept failing"
    return "the resolution was reached" if settings.is_resolved(bits) and not tally.doubt() else None


def has_signs(test: Test, trials: list[Trial]) -> bool:
    """Evidence grows slowly among many observables, so one observable that guesses well is also a sign of a leak."""
    if test.evidence > 0 or len(trials) > _LONGEST_SCREEN:
        return test.evidence > 0
    return min(_errors(trials).values(), default=len(trials)) <= _TELLING_ERRORS * len(trials)


def tellers(trials: list[Trial]) -> set[str]:
    """Returns `end` and the observables that guess the secret best, without their shape's ` #N` suffix."""
    errors = _errors(trials)
    best = dict.fromkeys(name.partition(" #")[0] for name in sorted(errors, key=errors.__getitem__))
    return {*list(best)[:_MOST_TELLERS], "end"}


def _errors(trials: list[Trial]) -> dict[str, int]:
    secrets = np.array([trial.secret for trial in trials], dtype=float)
    names = dict.fromkeys(name for trial in trials for name in trial.observation)
    return {
        name: fewest_errors(np.array([trial.observation.get(name) for trial in trials], dtype=float), secrets)
        for name in names
    }
