"""Give requests random streams of their own. vLLM draws every unseeded request's tokens from one."""

import importlib.util
import secrets
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.request import Request

from partywall.controls.core.seeds import SEED_ARGUMENT
from partywall.vllm import internals


def install(seeds_every_request: bool) -> None:
    initialise = Request.__init__

    def initialise_with_a_seed(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if (sampling := self.sampling_params) and sampling.seed is None:
            seed = (sampling.extra_args or {}).get(SEED_ARGUMENT)
            if type(seed) is int or seeds_every_request:
                internals.set_seed(sampling, seed % (1 << 63) if type(seed) is int else secrets.randbits(63))

    Request.__init__ = initialise_with_a_seed
    if current_platform.is_cpu() and importlib.util.find_spec(internals.FIRST_RUNNER):
        _spare_seeds_between_chunks(importlib.import_module(internals.FIRST_RUNNER).GPUModelRunner)


def _spare_seeds_between_chunks(runner: Any) -> None:
    """The first model runner samples after each chunk of a prompt, and then rewinds the request's generator.

    A CPU's generator cannot be rewound, and the engine dies. So it is left out of the draws that are thrown away.
    """
    sample_tokens = runner.sample_tokens

    def sample_without_rewinding(self: Any, *args: Any, **kwargs: Any) -> Any:
        internals.check("first model runner", self)
        generators, is_discarded = self.input_batch.generators, self.discard_request_mask.np
        spared = {row: generators.pop(row) for row in list(generators) if is_discarded[row]}
        try:
            return sample_tokens(self, *args, **kwargs)
        finally:
            generators.update(spared)

    runner.sample_tokens = sample_without_rewinding
