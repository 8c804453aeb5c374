"""Turn the shares' parts of a step into the batches that vLLM runs, one for each forward pass.

Invariant: where passes are apart, a batch holds the rows of one share, exactly as that share's scheduler made them.
"""

from dataclasses import dataclass, replace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from partywall.vllm.merging import join, unknown_fields
from partywall.vllm.share import StockShare

Part = tuple[StockShare, Any]
"""A part is a share, and its stock scheduler's output for one step."""
_ENDED = ("finished_req_ids", "preempted_req_ids")
_FOR_THE_WORKER = {"total_num_scheduled_tokens", "free_encoder_mm_hashes", "encoder_input_updates"}
_FOR_THE_WORKER.update(unknown_fields([SchedulerOutput]))


@dataclass
class Pass:
    batch: Any
    parts: list[Part]
    output: Any = None


def passes_of(parts: list[Part], is_joined: bool, drafts: int) -> list[Pass]:
    """A step has at least one pass, which may be empty."""
    passes = [Pass(join([output for _, output in parts]), parts)] if is_joined and parts else _apart(parts)
    for each in passes:
        if each.batch.num_spec_tokens_to_schedule != drafts:
            # Some drafters run only at their full length, even where no share will take their drafts.
            each.batch = replace(each.batch, num_spec_tokens_to_schedule=drafts)
    return passes


def _apart(parts: list[Part]) -> list[Pass]:
    """The first pass tells the worker of every request that has ended, so a part with only that needs no pass."""
    passes = [Pass(output, [(share, output)]) for share, output in parts if _needs_a_pass(output)]
    passes = passes or [Pass(SchedulerOutput.make_empty(), [])]
    passes[0].parts += [(share, output) for share, output in parts if not _needs_a_pass(output)]
    ended = {name: set[str]().union(*(getattr(output, name) or () for _, output in parts)) for name in _ENDED}
    if any(ended.values()):
        for each in passes:
            each.batch = replace(each.batch, **ended)
            ended = {name: set() for name in _ENDED}
    return passes


def _needs_a_pass(output: Any) -> bool:
    return any(value for name, value in vars(output).items() if name in _FOR_THE_WORKER)
