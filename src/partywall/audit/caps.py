"""The caps that would let a run finish, once it has stopped at one."""

import math

from partywall.audit.settings import Settings, trials_to_rule_out

# A trial also holds the victim's requests and the controls, whose times are not recorded.
_TRIAL_OVER_PROBE = 4
_TIME_MARGIN = 1.25


def hit_a_cap(stopped: str | None) -> bool:
    return any(cap in (stopped or "") for cap in ("trial cap", "time cap"))


def caps_that_would_do(settings: Settings, stopped: str, trials: int, probe_seconds: float, copies: int) -> str:
    """Both flags, since a run with one of them raised may only stop at the other."""
    wanted = 2 * max(trials_to_rule_out(settings.resolution), trials)
    pace = settings.max_seconds / max(1, trials)
    if "time cap" not in stopped:
        pace = min(pace, _TRIAL_OVER_PROBE * copies * probe_seconds)
    seconds = max(settings.max_seconds, 60 * math.ceil(_TIME_MARGIN * wanted * pace / 60))
    return f"`--max-trials {max(wanted, settings.max_trials)} --max-seconds {seconds:.0f}`"
