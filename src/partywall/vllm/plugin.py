"""The entry point that every vLLM process loads. It does nothing unless shares are in use."""

import os

from partywall.vllm.settings import CONTROL_VARIABLE


def register() -> None:
    if os.environ.get(CONTROL_VARIABLE):
        from partywall.vllm.api_server import install

        install()
