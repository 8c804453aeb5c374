"""Give requests random streams of their own. vLLM draws every unseeded request's tokens from one."""

import secrets
from typing import Any

from vllm.v1.request import Request

from partywall.controls.core.plugin import SEED_ARGUMENT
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
