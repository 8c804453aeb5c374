"""Make top-k and top-p follow a request's own row. vLLM's batch-invariant mode leaves their kernel out."""

import importlib

from vllm import envs

from partywall.vllm import internals

_ROWS = 32


def install() -> None:
    """The kernel adds up each row in pieces, and would choose their number from the rows in the batch."""
    if not (envs.VLLM_BATCH_INVARIANT and internals.SAMPLER_CAN_BE_INVARIANT):
        return
    kernels = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    internals.check("top-p kernels", kernels)
    num_splits = kernels.num_splits
    vars(kernels)["num_splits"] = lambda rows, sms: num_splits(_ROWS, sms)
