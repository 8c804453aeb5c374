"""The live progress of an audit, in few lines."""

from rich.console import Console
from rich.live import Live
from rich.text import Text

from partywall.audit.record.trials import Record, Setup
from partywall.audit.verdict.stopping import Test
from partywall.report import wording
from partywall.report.terminal import say


class TerminalProgress:
    def __init__(self, console: Console, brief: bool = False) -> None:
        self._console, self._brief = console, brief
        self._live = Live(console=console, transient=True, auto_refresh=False)
        self._copies = 1

    def planned(self, record: Record) -> None:
        run = record.run
        engine = " ".join(filter(None, (run.engine, run.engine_version)))
        self._say(f"Auditing {run.target} (engine: {engine}, model: {run.model})", "bold")
        self._say(f"Plan: {', '.join(run.experiments)}{', and screens of other shapes' * bool(run.screens)}.")
        self._show("Setting up.")

    def prepared(self, setup: Setup) -> None:
        if setup.copies > self._copies:
            self._copies = setup.copies
            self._say(f"Requests are sent {setup.copies} times, to reach every replica.", "dim")

    def foreseen(self, seconds: float) -> None:
        self._say(f"No clear leak so far. A pass takes about {wording.duration(seconds)} in all.")

    def warned(self, warning: str) -> None:
        say(self._console, warning, "yellow")

    def advanced(self, name: str, test: Test) -> None:
        state = "leak found" if test.detected_at else f"evidence {test.evidence:.1f} of {test.threshold:.1f}"
        self._show(f"{name}: trial {test.trials}, {state}")

    def stopped(self, name: str, reason: str) -> None:
        self._show(f"{name}: stopped, {reason}.")

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()

    def _say(self, text: str, style: str = "") -> None:
        if not self._brief:
            say(self._console, text, style)

    def _show(self, line: str) -> None:
        if self._console.is_terminal:
            self._live.start()
            self._live.update(Text(wording.printable(line)), refresh=True)
