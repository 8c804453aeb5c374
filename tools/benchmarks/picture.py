"""Draw the README's picture from two audits of `arrival`.

Run `python -m tools.benchmarks.picture BEFORE AFTER > docs/leak.svg`. Each argument is a `trials.jsonl`.
"""

import sys
from pathlib import Path

import numpy as np

from partywall.audit.record.trials import parse_record

WIDTH, HEIGHT, SPAN_MS, BINS = 380, 120, 60, 40
ARMS = (("the other team is idle", "#2b7bba"), ("the other team is active", "#d9622b"))
TITLES = ("Stock vLLM: the time gives it away", "With shares: the times are the same")


def panel(path, title, left):
    trials = [each for each in parse_record(Path(path).read_text()).trials["arrival"] if each.served]
    times, secrets = (np.array(column) for column in zip(*((1000 * t.seconds, t.secret) for t in trials), strict=True))
    low = 10 * round((np.median(times) - SPAN_MS / 2) / 10)
    counts = [np.histogram(times[secrets == arm], BINS, (low, low + SPAN_MS))[0] for arm in (0, 1)]
    yield f'<g transform="translate({left} 50)"><text y="-24" font-weight="bold">{title}</text>'
    for heights, (_, colour) in zip(counts, ARMS, strict=True):
        tops = HEIGHT * (1 - heights / np.max(counts))
        steps = "".join(f"V{top:.0f}h{WIDTH / BINS:g}" for top in tops)
        yield f'<path d="M0 {HEIGHT}{steps}V{HEIGHT}" fill="{colour}" fill-opacity=".45" stroke="{colour}"/>'
    for ms in range(0, SPAN_MS + 1, 20):
        yield f'<text x="{WIDTH * ms / SPAN_MS:.0f}" y="{HEIGHT + 18}" text-anchor="middle">{low + ms} ms</text>'
    yield f'<text y="-6" fill="#666">{len(trials):,} requests</text></g>'


if __name__ == "__main__":
    print('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 230" font-family="sans-serif" font-size="14">')
    print('<rect width="900" height="230" fill="white"/>')
    for path, title, left in zip(sys.argv[1:], TITLES, (35, 485), strict=True):
        print(*panel(path, title, left), sep="\n")
    print('<text x="35" y="216">How long one team\'s request takes, while:</text>')
    for (label, colour), left in zip(ARMS, (350, 560), strict=True):
        print(f'<rect x="{left}" y="205" width="12" height="12" fill="{colour}"/>')
        print(f'<text x="{left + 18}" y="216">{label}</text>')
    print("</svg>")
