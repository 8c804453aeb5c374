"""An engine as `cost --simulate` sees it: a formula for a step's time, and its sizes."""

from collections.abc import Hashable
from dataclasses import dataclass

from partywall.controls.shares.core.step_cost import StepCost
from partywall.controls.shares.core.table import Capacity
from partywall.cost.traces import PREFIX_TOKENS, Request
from partywall.errors import UserError
from partywall.policy.plan import BackendPlan, step_cost, step_terms
from partywall.sim.batcher import Sequence
from partywall.sim.stepper import Stepper
from partywall.wire.shape import Json

BYTES_PER_TOKEN = 4
PATIENCE_SECONDS = 300.0
"""A request that is still running this long after the trace's end counts as unfinished."""
_ENVELOPE_BYTES = 100
_SPARE = 1.02


@dataclass(frozen=True)
class EngineModel:
    name: str
    cost: StepCost
    kv_tokens: int
    context: int
    sequences: int
    step_tokens: int
    ticks: Json | None = None
    """These are the calibrated `ticks` as the policy writes them. A preset has None."""

    @property
    def whole(self) -> Capacity:
        return Capacity(self.kv_tokens // PREFIX_TOKENS, self.sequences, self.step_tokens)

    def stepper(self) -> Stepper:
        return Stepper(self.cost.of, self.whole, PREFIX_TOKENS)

    def ticks_to_try(self) -> Json:
        """Returns the calibrated ticks, or else those that `calibrate` gives such an engine."""
        step = step_terms(self.cost.scaled(_SPARE))
        times = {"hold": "60ms", "allowance": "15ms", "allowance_per_kb": "0.5ms"}
        sizes = {"kv_tokens": self.kv_tokens, "sequences": self.sequences, "step_tokens": self.step_tokens}
        return self.ticks or times | sizes | {"step": step, "margin": _SPARE, "context_tokens": self.context}


# Llama-3-8B in BF16 on one H100, summed from the vLLM kernel times in NVIDIA's aiconfigurator.
# Host time is left out. The 15 ms for a pass that leaves its CUDA graph is an assumption.
_H100_8B = StepCost(1.1, 5.8, 0.0175, 0, 4.15e-5, 8e-7, chunk_floor=15.0)
_PRESETS = {"h100-8b": EngineModel("h100-8b", _H100_8B, 450_000, 131_072, 1024, 8192)}


def engine_model(name: str, backend: BackendPlan, ticks: Json | None) -> EngineModel:
    """`ticks` are the backend's, as the policy has them."""
    if name in _PRESETS:
        return _PRESETS[name]
    if name != "calibrated":
        raise UserError(f"--simulate takes {', '.join(_PRESETS)} or calibrated")
    if not ((fitted := backend.config.ticks) and fitted.kv_tokens):
        raise UserError(f"the backend {backend.name} has no `ticks` to model it by; run `partywall calibrate --write`")
    cost = step_cost(fitted.step).scaled(1 / fitted.margin)
    context = fitted.context_tokens or fitted.kv_tokens
    return EngineModel(name, cost, fitted.kv_tokens, context, fitted.sequences, fitted.step_tokens, ticks)


def size_of(request: Request) -> int:
    return _ENVELOPE_BYTES + BYTES_PER_TOKEN * request.prompt


def sequence_of(number: int, request: Request, owner: Hashable) -> Sequence:
    """`owner` is the request's cache partition. With None, nothing of it is cached."""
    whole = request.prefix[: request.prompt // PREFIX_TOKENS] if owner else ()
    return Sequence(str(number), request.prompt, request.output, [(owner, block) for block in whole])
