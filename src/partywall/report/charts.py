"""Geometry for the report's two charts, in a 400 by 120 plot area."""

import math
from dataclasses import dataclass

from partywall.audit.verdict.findings import ChannelFinding, Histogram

WIDTH, HEIGHT = 400, 120


@dataclass(frozen=True)
class EvidenceChart:
    points: str
    zero: float
    threshold: float
    top: float


def outlines(histogram: Histogram) -> list[str]:
    """Returns the points of a stepped polygon for each arm, which is scaled to its own number of trials."""
    shares = [[count / max(1, sum(counts)) for count in counts] for counts in histogram.counts]
    tallest, step = max(map(max, shares)) or 1, WIDTH / len(shares[0])
    return [
        " ".join(
            [
                f"0,{HEIGHT}",
                *(
                    f"{(i + side) * step:.1f},{HEIGHT * (1 - share / tallest):.1f}"
                    for i, share in enumerate(arm)
                    for side in (0, 1)
                ),
                f"{WIDTH},{HEIGHT}",
            ]
        )
        for arm in shares
    ]


def evidence_chart(finding: ChannelFinding) -> EvidenceChart:
    threshold = -math.log2(finding.alpha)
    levels = [level for _, level in finding.evidence]
    top, bottom = max(threshold * 1.25, *levels), min(-1.0, *levels)

    def height(level: float) -> float:
        return round(HEIGHT * (top - level) / (top - bottom), 1)

    points = " ".join(
        f"{WIDTH * trial / finding.trials:.1f},{height(level)}" for trial, level in [(0, 0.0), *finding.evidence]
    )
    return EvidenceChart(points, height(0), height(threshold), top)
