"""What runs inside vLLM: `vllm serve MODEL --scheduler-cls partywall.vllm.Scheduler`."""

from typing import Any


def __getattr__(name: str) -> Any:
    # The import is lazy, since every vLLM process loads this package's plug-in, whether or not shares are in use.
    if name != "Scheduler":
        raise AttributeError(name)
    from partywall.vllm.scheduler import Scheduler

    return Scheduler
