"""The entry point that every vLLM process loads. Without shares it only makes a gateway's seeds and salts work."""

import os
from functools import cache

from partywall.controls.core.plugin import PLUGIN_METRIC, SALTS_METRIC
from partywall.vllm.settings import CONTROL_VARIABLE


@cache
def register() -> None:
    from prometheus_client import Gauge

    from partywall.vllm import first_runner, grammar_salts, seeds

    has_shares = bool(os.environ.get(CONTROL_VARIABLE))
    seeds.install(seeds_every_request=has_shares)
    first_runner.install(has_shares)
    Gauge(PLUGIN_METRIC, "Partywall's plug-in is loaded.", multiprocess_mode="max").set(1)
    # That cache is on disk, and every backend finds it.
    if os.environ.get("VLLM_V1_USE_OUTLINES_CACHE") != "1":
        grammar_salts.install()
        Gauge(SALTS_METRIC, "Each cache_salt has grammar caches of its own.", multiprocess_mode="max").set(1)
    if has_shares:
        from partywall.vllm import api_server, sampler

        api_server.install()
        sampler.install()
