"""Records made by hand, so that a test can choose each verdict."""

import io
import random

from rich.console import Console

from partywall.audit.record.trials import FORMAT, OpenRoute, Record, Run, Setup, Stop, Surface, Trial
from partywall.audit.settings import Settings
from partywall.report.html import render_html
from partywall.report.terminal import print_report

STARTED = "2026-01-02T03:04:05+00:00"
ROUTES = [
    OpenRoute("/props", "the server's settings", needs_key=True),
    OpenRoute("/metrics", "load", needs_key=False),
    OpenRoute("/server_info", "every setting, which on SGLang includes the API keys", needs_key=True),
]
_TRIALS = {"leak": 60, "pass": 700, "short": 20}


def record(kinds, *, routes=(), echoed=False, stop="the trial cap was reached", copies=1, settings=None, **run):
    """`kinds` maps each experiment to leak, pass or short. Those about load share a remedy."""
    chosen = Settings(tuple(kinds), **{"resolution": 0.35} | (settings or {}))
    result = Record(Run(FORMAT, "1", "3", STARTED, run.pop("target", "http://llm"), chosen, list(kinds), **run))
    result.add(Surface(list(routes), echoed))
    rng = random.Random(1)
    for name, kind in kinds.items():
        remedy = "Mask the load." if name in ("batching", "arrival") else f"Close {name}."
        question = f"whether another tenant used {name}"
        result.add(Setup(name, question, ("no", "yes"), "co-tenant", ["cached_tokens"], {}, remedy, copies=copies))
        for index in range(_TRIALS[kind]):
            secret = rng.getrandbits(1)
            seen = 349 * secret if kind == "leak" else rng.random()
            result.add(Trial(name, index, secret, {"cached_tokens": seen}, seconds=0.01))
        result.add(Stop(name, stop))
    return result


def readings(report):
    """The report as the terminal and the page word it, each on one line."""
    print_report(Console(file=(terminal := io.StringIO()), width=80), report)
    page = render_html(report).decode().partition("<body>")[2]
    return [" ".join(text.split()) for text in (terminal.getvalue(), page)]
