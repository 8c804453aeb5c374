"""The test itself, on known channels and on recorded runs: `python -m benchmarks.evidence [CASE...]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import main
from devtools.servers import PARTYWALL
from partywall.audit.recordings import open_recording
from partywall.audit.verdict import judge
from partywall.leakage import measure
from partywall.sim.shapes import SHAPES, restless_noise, shift


def known_sizes():
    for name, shape in SHAPES.items():
        runs = [measure(*shape.sample(np.random.default_rng(seed), 2000)).bits for seed in range(100)]
        errors = np.array([bits.estimate for bits in runs]) - shape.bits()
        covered = sum(bits.lower <= shape.bits() and bits.upper >= shape.advantage() - 1e-9 for bits in runs)
        print(f"| {name} | {shape.bits():.3f} | {errors.mean():+.3f} | {(abs(errors) <= 0.05).sum()} | {covered} |")


def false_alarms():
    generators = map(np.random.default_rng, range(1000))
    runs = [measure(restless_noise(rng, 500), rng.integers(0, 2, 500), 0.05) for rng in generators]
    print(f"{sum(run.detected_at is not None for run in runs)} false alarms in 1,000 runs at alpha 0.05")


def recorded():
    """GU_DATA is a folder of runs from github.com/chenchenygu/auditing-prompt-caching."""
    if not (paths := sorted(Path(os.environ.get("GU_DATA", "")).glob("*_n*_p*.json"))):
        sys.exit("set GU_DATA to a folder of the runs of Gu et al.")
    runs = []
    for path in paths:
        theirs = min(each["ks_2samp"]["pvalue"] for each in json.loads(path.read_text())["stats"].values() if each)
        (record := open_recording(path)).override(alpha=1e-8)
        runs.append((theirs, judge(record).channels[0].detected_at))
    leaks, quiet = [at for p, at in runs if p < 1e-8], [at for p, at in runs if p > 0.05]
    print(
        f"found {sum(map(bool, leaks))} of {len(leaks)}, in a median of {np.median([at or 500 for at in leaks])} probes"
    )
    print(f"flagged {sum(map(bool, quiet))} of the {len(quiet)} with p > 0.05")


def analyze_cost():
    for trials in (500, 10_000, 100_000):
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
            rows = zip(*shift(1).sample(np.random.default_rng(0), trials), strict=True)
            file.write("latency,secret\n" + "".join(f"{value},{secret}\n" for value, secret in rows))
            file.flush()
            start = time.perf_counter()
            process = subprocess.Popen([*PARTYWALL, "analyze", file.name], stdout=subprocess.DEVNULL)
            usage = os.wait4(process.pid, 0)[2]
            print(f"{trials} trials: {time.perf_counter() - start:.2f} s, {usage.ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main([known_sizes, false_alarms, recorded, analyze_cost])
