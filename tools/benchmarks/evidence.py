"""The test itself, on known channels and on recorded runs: `python -m tools.benchmarks.evidence [CASE...]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from partywall.audit.record.recordings import open_recording
from partywall.audit.settings import Settings
from partywall.audit.verdict.judging import judge
from partywall.leakage import LevelsTest, SequentialTest, measure
from partywall.sim.shapes import SHAPES, restless_noise, shift
from tests.support.auditing import audit_sim
from tools.benchmarks.harness import main
from tools.servers import PARTYWALL

RESOLUTIONS = (0.35, 0.15, 0.05)


def looks(values, secrets, every):
    """The figures of one run after every so many trials. Blocks give what single trials would, much sooner."""
    test = SequentialTest([str(column) for column in range(values.shape[1])])
    for start in range(0, len(secrets), every):
        block = secrets[start : start + every].astype(float)
        test._extend(values[start : start + every], block, np.full(len(block), 0.5))
        yield test.trials, test.bits()


def upper_at_stop(run, resolution):
    """Of a run that stops as soon as `upper` is within the resolution."""
    return next((bits for bits in run if bits.upper <= resolution), run[-1]).upper


def known_sizes():
    print("| Shape | True bits | Mean error | Within 0.05 | Median upper | At the end | At the stop | At every look |")
    for name, shape in SHAPES.items():
        # Both are numerical integrals, so they get a hair's allowance.
        truth, advantage = shape.bits() - 1e-9, shape.advantage() - 1e-9
        samples = (shape.sample(np.random.default_rng(seed), 2000) for seed in range(100))
        runs = [[bits for _, bits in looks(values[:, None], secrets, 50)] for values, secrets in samples]
        ends = [run[-1] for run in runs]
        errors = np.array([bits.estimate for bits in ends]) - truth
        counts = (
            sum(bits.lower <= truth <= bits.upper and advantage <= bits.advantage for bits in ends),
            min(sum(upper_at_stop(run, resolution) >= truth for run in runs) for resolution in RESOLUTIONS),
            sum(all(bits.upper >= truth for bits in run) for run in runs),
        )
        accuracy = f"{errors.mean():+.3f} | {(abs(errors) <= 0.05).sum()}"
        upper = np.median([bits.upper for bits in ends])
        print(f"| {name} | {truth:.3f} | {accuracy} | {upper:.3f} | {' | '.join(map(str, counts))} |")


def long_runs():
    """Where `upper` ends up once little but the quantisation is left, for the shape that loses most to it."""
    shape = SHAPES["rare but certain"]
    samples = (shape.sample(np.random.default_rng(seed), 20_000) for seed in range(20))
    runs = [dict(looks(values[:, None], secrets, 5000)) for values, secrets in samples]
    for trials in (5000, 10_000, 20_000):
        uppers = np.array([run[trials].upper for run in runs])
        print(
            f"{trials} trials: median upper {np.median(uppers):.3f}, covers in {(uppers >= shape.bits()).sum()} of 20"
        )


def no_leak():
    """24 observables of pure noise. The first 5 of the 20 runs go on to 10,000 trials."""
    runs = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        trials = 10_000 if seed < 5 else 2000
        runs.append(dict(looks(rng.normal(size=(trials, 24)), rng.integers(0, 2, trials), 20)))
    print("| Trials | Runs | Median upper | Largest upper | Median advantage |")
    for trials in (300, 1000, 2000, 10_000):
        uppers = [run[trials].upper for run in runs if trials in run]
        advantage = np.median([run[trials].advantage for run in runs if trials in run])
        print(f"| {trials:,} | {len(uppers)} | {np.median(uppers):.3f} | {max(uppers):.4f} | {advantage:.3f} |")
    for resolution in RESOLUTIONS:
        is_resolved = Settings(resolution=resolution).is_resolved
        stops = [min(trials for trials, bits in run.items() if is_resolved(bits)) for run in runs]
        print(f"resolution {resolution}: a pass after {min(stops)} to {max(stops)} trials, median {np.median(stops)}")


def false_alarms():
    generators = map(np.random.default_rng, range(1000))
    runs = [measure(restless_noise(rng, 500), rng.integers(0, 2, 500), 0.05) for rng in generators]
    print(f"{sum(run.detected_at is not None for run in runs)} false alarms in 1,000 runs at alpha 0.05")


def levels():
    """Sixteen levels in normal noise, for 160 trials as in an audit."""
    for noise in (0.01, 0.5, 2.0):
        grid = np.linspace(-8 * noise, 15 + 8 * noise, 200_001)
        density = np.exp(-((grid[:, None] - np.arange(16)) ** 2) / (2 * noise**2)).mean(1) / (
            noise * np.sqrt(2 * np.pi)
        )
        truth = -(density * np.log2(density + 1e-300)).sum() * (grid[1] - grid[0]) - np.log2(
            noise * np.sqrt(2 * np.pi * np.e)
        )
        results = []
        for seed in range(100):
            rng, test = np.random.default_rng(seed), LevelsTest(["x"], 16)
            for level in rng.integers(16, size=160):
                test.add({"x": rng.normal(level, noise)}, int(level))
            results.append(test.bits())
        estimate, lower = (np.mean([getattr(each, name) for each in results]) for name in ("estimate", "lower"))
        print(f"| {truth:.2f} | {estimate:.2f} | {lower:.2f} | {sum(each.lower <= truth for each in results)} |")


def screens_false_alarms():
    """Whole default audits of a sealed simulated engine, at alpha 0.2, with each experiment capped at 40 trials."""
    sealed = {"cache": "per_key", "contention": False, "grammars": "per_key", "context": 2048}
    options = {"screens": True, "alpha": 0.2, "max_trials": 40, "max_replicas": 1, "surface": False}
    reports = [audit_sim("cache,batching,arrival", sealed | {"seed": n}, seed=n, **options) for n in range(30)]
    print(f"{sum(report.verdict == 'leak' for report in reports)} of {len(reports)} audits raised an alarm")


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
    main([known_sizes, long_runs, no_leak, false_alarms, levels, screens_false_alarms, recorded, analyze_cost])
