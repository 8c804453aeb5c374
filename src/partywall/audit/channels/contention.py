"""The base of experiments in which the victim's requests and the probe are in the engine together."""

from partywall.audit.record.trials import Control
from partywall.audit.target.replicas import OwnLoad
from partywall.audit.trial.experiment import Checks, Experiment

MASKING = (
    "No engine setting closes this. Give sensitive tenants a backend of their own, or use `partywall serve` "
    "with `sensitive_tenants: shares` on vLLM, and `isolated_batches` or `pad_to_quantum: all_requests` elsewhere."
)
_MET = Control(
    "the victim's requests slowed the probe when sent with the prober's own key",
    "The requests and the probe may reach different replicas. Raise --prompt-tokens or --max-replicas.",
)
_FEW_COPIES, _ROUNDS = 8, 8


class Contention(Experiment):
    async def prepare(self) -> None:
        self.prompt_tokens = await self.survey.loading_size(self.route)
        self._own_load = OwnLoad(self.target)
        self.copies = await self.copies_by_either(self.prompt_tokens)
        if await self.survey.by_load(self.route, self.prompt_tokens):
            self.controls = self.controls | {"met": _MET}

    async def waive_a_meeting_that_cannot_show(self) -> None:
        """Drop `met` if it fails: a few copies may meet only in the key's own queue, which one request cannot fill."""
        if "met" in self.controls and 1 < self.copies <= _FEW_COPIES:
            rounds = [await self.target.patiently(self.control_round) for _ in range(_ROUNDS)]
            if not all(each["met"] for each in rounds):
                self.controls = {name: control for name, control in self.controls.items() if name != "met"}
                self.notes.append("One request did not always slow the same key's probes. The two may not have met.")

    async def control_round(self) -> Checks:
        if "met" not in self.controls:
            return {}
        # A probe that goes first holds its key's place in any queue, and need not be slowed.
        while (plan := self.plan()).probes[0].offset < plan.arms[1][0].offset:
            continue
        return {"met": await self._own_load.slows(plan.arms[1] + plan.probes, self.plan().probes, len(plan.probes))}
