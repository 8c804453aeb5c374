"""Judge controls over a whole run."""

from collections import Counter

from partywall.audit.record.trials import OWN_REUSE, Setup, Trial
from partywall.audit.settings import Settings
from partywall.audit.verdict.findings import ControlFinding

MIN_SERVED_SHARE = 0.9
MIN_HELD_SHARE = 0.8
_MIN_JUDGED = 8


class Tally:
    def __init__(self, setup: Setup, settings: Settings) -> None:
        self._setup, self._settings = setup, settings
        self.trials = self.served = 0
        self._held: Counter[str] = Counter()
        self._judged: Counter[str] = Counter()

    def add(self, trial: Trial) -> None:
        self.trials += 1
        self.served += trial.served
        for name, held in trial.checks.items():
            self._judged[name] += 1
            self._held[name] += held

    def controls(self) -> list[ControlFinding]:
        findings = []
        for name, control in self._setup.controls.items():
            held, judged = self._held[name], self._judged[name]
            if self._settings.sham or (name == OWN_REUSE and self._settings.expect_no_reuse):
                findings.append(ControlFinding(name, control.claim, held, judged, "waived"))
            else:
                passed = judged >= _MIN_JUDGED and held >= MIN_HELD_SHARE * judged
                findings.append(ControlFinding(name, control.claim, held, judged, "passed" if passed else "failed"))
        return findings

    def doubt(self) -> tuple[str, str] | None:
        """Returns why a run that found nothing cannot pass, and the remedy, or None if there is no such reason."""
        if self.served < MIN_SERVED_SHARE * self.trials:
            reason = f"Only {self.served} of {self.trials} trials were served in full."
            return reason, "Raise the keys' limits or --timeout, or audit when the server is healthy."
        for finding in self.controls():
            if finding.state == "failed":
                count = f"in {finding.held} of {finding.judged} checks, {finding.claim}"
                if finding.judged < _MIN_JUDGED and finding.held == finding.judged:
                    return f"The control needs {_MIN_JUDGED} checks: {count}.", "Run more trials."
                return f"The control failed: {count}.", self._setup.controls[finding.name].remedy
        return None

    def hopeless(self) -> bool:
        return any(c.state == "failed" and c.judged >= _MIN_JUDGED and c.held < c.judged / 3 for c in self.controls())
