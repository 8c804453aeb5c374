"""The entry point that every vLLM process loads. Without shares it only makes a gateway's seeds and salts work."""

import logging
import os
from functools import cache

from partywall.controls.core.plugin import PLUGIN_METRIC, SALTS_METRIC
from partywall.vllm.settings import CONTROL_VARIABLE


@cache
def register() -> None:
    has_shares = bool(os.environ.get(CONTROL_VARIABLE))
    try:
        _install(has_shares)
    except Exception as error:
        if has_shares:
            raise
        # A gateway sees which of the metrics are missing, and does not rely on what they stand for.
        logging.getLogger("vllm.partywall").warning("Partywall's plug-in does not fit this vLLM: %r", error)


def _install(has_shares: bool) -> None:
    from prometheus_client import Gauge

    from partywall.vllm import first_runner, seeds

    seeds.install(seeds_every_request=has_shares)
    first_runner.install(has_shares)
    Gauge(PLUGIN_METRIC, "Partywall's plug-in is loaded.", multiprocess_mode="max").set(1)
    # Outlines' cache on disk is found by every backend, so salts could not divide it.
    if os.environ.get("VLLM_V1_USE_OUTLINES_CACHE") != "1":
        from partywall.vllm import grammar_salts

        grammar_salts.install()
        Gauge(SALTS_METRIC, "Each cache_salt has grammar caches of its own.", multiprocess_mode="max").set(1)
    if has_shares:
        from partywall.vllm import api_server, arguments, sampler

        for part in (api_server, arguments, sampler):
            part.install()
