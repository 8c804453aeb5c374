"""Derived screens need no trials of their own: they read another experiment's trials in another way."""

from itertools import combinations

from msgspec.structs import replace

from partywall.audit.record.trials import Setup, Trial

Observation = dict[str, float | None]

NEXT_TRIAL, DIFFERENCES = "next-trial", "differences"
MOST_COLUMNS_TO_PAIR = 16


def derive(name: str, setup: Setup, trials: list[Trial]) -> tuple[Setup, list[Trial]]:
    if name.endswith(NEXT_TRIAL):
        shape, names = "a leak that shows one trial late", setup.observables
        observations: list[Observation] = [*(trial.observation for trial in trials[1:]), {}]
    else:
        pairs = {f"{a} - {b}": (a, b) for a, b in combinations(setup.observables[:MOST_COLUMNS_TO_PAIR], 2)}
        shape, names = f"a difference between two of the first {MOST_COLUMNS_TO_PAIR} columns", list(pairs)
        observations = [_differences(trial.observation, pairs) for trial in trials]
    derived = [replace(trial, observation=each) for trial, each in zip(trials, observations, strict=True)]
    return replace(setup, experiment=name, observables=names, shape=shape, rehearsals=[]), derived


def _differences(observation: Observation, pairs: dict[str, tuple[str, str]]) -> Observation:
    values = {name: (observation.get(a), observation.get(b)) for name, (a, b) in pairs.items()}
    return {name: a - b for name, (a, b) in values.items() if a is not None and b is not None}
