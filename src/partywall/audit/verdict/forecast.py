"""Whether a run can reach a pass within its caps, and the caps that would do."""

import math

from partywall.audit.settings import Settings, trials_to_rule_out

# Some runs take this many times the usual number of trials.
_TRIAL_MARGIN = 2
_TIME_MARGIN = 1.25
# A trial also holds the victim's requests and the controls, whose times are not recorded.
_TRIAL_OVER_PROBE = 4
_OUT_OF_TIME = "the run reached its --total-seconds"


def out_of_time(pass_seconds: float) -> str:
    """`pass_seconds` is 0 if the run had not got far enough to tell."""
    advice = (
        f"a pass needs about {pass_seconds:,.0f} s" if pass_seconds else "it was too short to tell what a pass needs"
    )
    return f"{_OUT_OF_TIME}; {advice}"


def is_out_of_time(stopped: str) -> bool:
    return stopped.startswith(_OUT_OF_TIME)


def too_few_trials(settings: Settings) -> str | None:
    needed = trials_to_rule_out(settings.resolution)
    if settings.max_trials >= needed:
        return None
    problem = (
        f"Ruling out {settings.resolution:g} bit takes about {needed:,} trials; the cap is {settings.max_trials:,}"
    )
    return _warning(problem, f"--max-trials {_TRIAL_MARGIN * needed}")


def too_little_time(name: str, seconds_per_trial: float, settings: Settings) -> str | None:
    needed = seconds_per_trial * min(settings.max_trials, trials_to_rule_out(settings.resolution))
    if settings.max_seconds >= needed:
        return None
    problem = f"{name} cannot reach a verdict within its cap of {settings.max_seconds:,g} s"
    return _warning(f"{problem}: it needs about {needed:,.0f} s", _flags(settings, seconds_per_trial))


def hit_a_cap(stopped: str) -> bool:
    return any(cap in stopped for cap in ("trial cap", "time cap"))


def caps_that_would_do(settings: Settings, stopped: str, trials: int, probe_seconds: float, copies: int) -> str:
    """Returns the flags that would let a run finish, after it has stopped at a cap."""
    seconds_per_trial = settings.max_seconds / max(1, trials)
    if "time cap" not in stopped:
        seconds_per_trial = min(seconds_per_trial, _TRIAL_OVER_PROBE * copies * probe_seconds)
    return f"`{_flags(settings, seconds_per_trial, trials)}`"


def _flags(settings: Settings, seconds_per_trial: float, trials_so_far: int = 0) -> str:
    """Raise both caps, since a run with only one of them raised may stop at the other."""
    trials = _TRIAL_MARGIN * max(trials_to_rule_out(settings.resolution), trials_so_far)
    seconds = 60 * math.ceil(_TIME_MARGIN * trials * seconds_per_trial / 60)
    return f"--max-trials {max(trials, settings.max_trials)} --max-seconds {max(seconds, settings.max_seconds):.0f}"


def _warning(problem: str, flags: str) -> str:
    outcome = "It can still find a leak, but will otherwise end as inconclusive."
    return f"{problem}. {outcome} Pass {flags}, or a larger --resolution."
