"""Whether a run can reach a pass within its caps."""

import math
from dataclasses import dataclass

from partywall.audit.settings import Settings, trials_to_rule_out

# Some runs take this much longer than the usual one.
_MARGIN = 2
_OUTCOME = "It can still find a leak, but will otherwise end as inconclusive."


@dataclass(frozen=True)
class Cost:
    """Of one trial, with its share of the control rounds."""

    requests: float
    tokens: float
    seconds: float


def too_few_trials(settings: Settings) -> str | None:
    needed = trials_to_rule_out(settings.resolution)
    if settings.max_trials >= needed:
        return None
    return (
        f"Ruling out {settings.resolution:g} bit takes about {needed:,} trials; the cap is {settings.max_trials:,}. "
        f"{_OUTCOME} Pass --max-trials {needed * _MARGIN}, or a larger --resolution."
    )


def too_little_time(name: str, seconds_per_trial: float, settings: Settings) -> str | None:
    needed = seconds_per_trial * min(settings.max_trials, trials_to_rule_out(settings.resolution))
    if settings.max_seconds >= needed:
        return None
    return (
        f"{name} cannot reach a verdict within its cap of {settings.max_seconds:,g} s: it needs about "
        f"{needed:,.0f} s. {_OUTCOME} Pass --max-seconds {math.ceil(needed * _MARGIN)}, or a larger --resolution."
    )
