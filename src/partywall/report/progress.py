"""The plan and the live progress of an audit."""

from rich.console import Console
from rich.live import Live
from rich.text import Text

from partywall.audit.record.trials import Record, Setup
from partywall.audit.settings import trials_to_rule_out
from partywall.audit.verdict.forecast import Cost
from partywall.audit.verdict.stopping import Test
from partywall.report import wording
from partywall.report.terminal import say

_TRIALS_TO_SIZE_A_LEAK = 75
_LOG_EVERY = 100


class TerminalProgress:
    def __init__(self, console: Console, brief: bool = False) -> None:
        self._console, self._brief = console, brief
        self._live = Live(console=console, transient=True, auto_refresh=False)

    def planned(self, record: Record) -> None:
        run = record.run
        self._settings = run.settings
        if not self._brief:
            engine = " ".join(filter(None, (run.engine, run.engine_version)))
            say(self._console, f"Auditing {run.target} (engine: {engine}, model: {run.model})", "bold")
            for note in run.notes:
                say(self._console, note, "yellow")
            caps = f"{run.settings.max_trials:,} trials or {wording.duration(run.settings.max_seconds)}"
            say(
                self._console,
                f"Plan: {', '.join(run.experiments)}; alpha {run.settings.alpha:g}; each capped at {caps}.",
            )
            if run.screens:
                say(self._console, f"Then {len(run.screens)} other shapes are screened; --no-screens leaves them out.")
            if (most := run.settings.max_replicas) > 1:
                search = f"It first looks for up to {most} replicas; fewer --max-replicas are quicker."
                say(self._console, search, "dim")

    def preparing(self, name: str) -> None:
        if not self._brief:
            say(self._console, f"{name}: setting up.", "dim")

    def prepared(self, setup: Setup, cost: Cost) -> None:
        if not self._brief:
            to_clear = trials_to_rule_out(self._settings.resolution)
            leak, clear = (
                f"{trials * cost.requests:,.0f} requests, {trials * cost.tokens:,.0f} tokens, "
                + wording.duration(trials * cost.seconds)
                for trials in (min(n, self._settings.max_trials) for n in (_TRIALS_TO_SIZE_A_LEAK, to_clear))
            )
            say(self._console, f"{setup.experiment}: about {leak} to size a clear leak; {clear} to rule one out.")
            if setup.copies > 1:
                copies = f"The victim sends {setup.copies} copies of each request, to reach the prober's replica."
                say(self._console, copies, indent=2)

    def warned(self, warning: str) -> None:
        say(self._console, warning, "yellow")

    def advanced(self, name: str, test: Test) -> None:
        state = "leak found, sizing it" if test.detected_at else f"evidence {test.evidence:.1f} of {test.threshold:.1f}"
        if self._console.is_terminal:
            line = f"{name}: trial {test.trials}, {state}, bits {wording.bits(test.bits())}"
            self._live.start()
            self._live.update(Text(line), refresh=True)
        elif not self._brief and (test.trials % _LOG_EVERY == 0 or test.trials == test.detected_at):
            say(self._console, f"{name}: trial {test.trials}, {state}", "dim")

    def stopped(self, name: str, reason: str) -> None:
        self.close()
        if not self._brief:
            say(self._console, f"{name}: stopped, {reason}.", "dim")

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()
