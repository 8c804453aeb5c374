"""When an experiment has had enough trials."""

from partywall.audit.record.trials import SCREEN_TRIALS
from partywall.audit.settings import Settings
from partywall.audit.verdict.controls import Tally
from partywall.leakage import LevelsTest, SequentialTest

Test = SequentialTest | LevelsTest
_LOOK_EVERY = 5
_SIZING_TRIALS = 160
_LONGEST_SCREEN = 10 * SCREEN_TRIALS


def enough(test: Test, tally: Tally, settings: Settings, is_full: bool) -> str | None:
    if test.trials >= settings.max_trials:
        return "the trial cap was reached"
    if test.trials < SCREEN_TRIALS or test.trials % _LOOK_EVERY:
        return None
    if isinstance(test, LevelsTest):
        return "the leak was sized" if test.trials >= _SIZING_TRIALS or test.evidence < 0 else None
    if not is_full:
        is_promising = test.detected_at is None and test.evidence > 0 and test.trials < _LONGEST_SCREEN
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
