"""Each test file has one engine, which its `ENGINE` describes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.whole_vllm.stack import started


@pytest.fixture(scope="session")
def stacks(request, tmp_path_factory):
    """They start side by side, since a gateway's canaries mostly wait."""
    modules = {item.module for item in request.session.items if "stacks" in item.fixturenames}
    with contextlib.ExitStack() as ending:
        with ThreadPoolExecutor() as threads:
            starts = {
                module: threads.submit(ending.enter_context, started(tmp_path_factory.mktemp("vllm"), **module.ENGINE))
                for module in modules
            }
        yield {module: start.result() for module, start in starts.items()}


@pytest.fixture
def stack(request, stacks):
    return stacks[request.module]
