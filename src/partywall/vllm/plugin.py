"""The entry point that every vLLM process loads. Without shares it only makes a gateway's seeds work."""

import os
from functools import cache

from partywall.controls.core.plugin import PLUGIN_METRIC
from partywall.vllm.settings import CONTROL_VARIABLE


@cache
def register() -> None:
    from prometheus_client import Gauge

    from partywall.vllm import first_runner, seeds

    has_shares = bool(os.environ.get(CONTROL_VARIABLE))
    seeds.install(seeds_every_request=has_shares)
    first_runner.install(has_shares)
    Gauge(PLUGIN_METRIC, "Partywall's plug-in is loaded.", multiprocess_mode="max").set(1)
    if has_shares:
        from partywall.vllm import api_server, sampler

        api_server.install()
        sampler.install()
