"""Repairs to vLLM's first model runner, which its CPU build uses. Later releases have only the second."""

import importlib.util
from typing import Any

from vllm.platforms import current_platform

from partywall.vllm import internals


def install(has_shares: bool) -> None:
    if not importlib.util.find_spec(internals.FIRST_RUNNER) or not (has_shares or current_platform.is_cpu()):
        return
    runner = importlib.import_module(internals.FIRST_RUNNER).GPUModelRunner
    if current_platform.is_cpu():
        _spare_seeds_between_chunks(runner)
    if has_shares:
        _place_rows_afresh(runner)


def _place_rows_afresh(runner: Any) -> None:
    """The runner leaves a request in its row until a pass runs without it.

    The order of one share's rows would then show whether another share had run, and rounding can follow that order.
    """
    update_states = runner._update_states

    def update_from_no_rows(self: Any, scheduler_output: Any) -> Any:
        internals.check("first model runner", self)
        for request_id in list(self.input_batch.req_id_to_index):
            self.input_batch.remove_request(request_id)
        return update_states(self, scheduler_output)

    runner._update_states = update_from_no_rows


def _spare_seeds_between_chunks(runner: Any) -> None:
    """The runner samples after each chunk of a prompt, and then rewinds the request's generator.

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
