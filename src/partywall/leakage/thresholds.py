"""What a few dozen trials can rule out: how often the best threshold on one observable can be right."""

import math
from collections.abc import Iterable

import numpy as np

from partywall.leakage.bounds import DELTA
from partywall.leakage.predictor import Floats

_STEPS = 100


def best_accuracy(columns: Iterable[Floats], secrets: Floats) -> float:
    """Bound the best threshold's accuracy at 95%, if the trials are independent and their number was fixed beforehand.

    The best rule makes no fewer errors than the fewest that any rule made, so one binomial bound covers all rules.
    """
    trials, errors = len(secrets), min(fewest_errors(column, secrets) for column in columns)

    def is_ruled_out(accuracy: float) -> bool:
        odds = math.log(accuracy), math.log(1 - accuracy)
        terms = (math.log(math.comb(trials, k)) + (trials - k) * odds[0] + k * odds[1] for k in range(errors))
        return sum(map(math.exp, terms)) >= 1 - DELTA

    return next((step / _STEPS for step in range(_STEPS // 2, _STEPS) if is_ruled_out(step / _STEPS)), 1.0)


def fewest_errors(column: Floats, secrets: Floats) -> int:
    """Returns the fewest errors of any threshold on the column. Absent values all get their likelier guess."""
    is_known = np.isfinite(column)
    order = np.argsort(column[is_known])
    values, ones = column[is_known][order], np.concatenate([[0], np.cumsum(secrets[is_known][order])])
    cuts = np.concatenate([[0], 1 + np.flatnonzero(np.diff(values)), [len(values)]])
    errors = ones[cuts] + (len(values) - cuts) - (ones[-1] - ones[cuts])
    absent = secrets[~is_known]
    return int(np.minimum(errors, len(values) - errors).min() + min(absent.sum(), len(absent) - absent.sum()))
