"""Measure how much observations reveal about a secret. This package takes numbers, and needs no server.

>>> result = measure([0.1, 0.9, 0.9, 0.1, 0.9, 0.1, 0.1, 0.9] * 8, [0, 1, 1, 0, 1, 0, 0, 1] * 8)
>>> result.detected_at is not None
True
"""

from partywall.leakage.exposure import Exposure, exposure
from partywall.leakage.levels import LevelsTest
from partywall.leakage.measurement import Measurement, ObservableSummary, measure
from partywall.leakage.sequential import Bits, SequentialTest

__all__ = [
    "Bits",
    "Exposure",
    "LevelsTest",
    "Measurement",
    "ObservableSummary",
    "SequentialTest",
    "exposure",
    "measure",
]
