import gc
import inspect
import logging
import os
import shutil

import pytest
from hypothesis import settings

from partywall.sim.app import SimApp
from tests.support.processes import serving
from tests.support.virtual import run
from tools.fetch import FAST_MODEL, HELM, LLAMA_SERVER, NGINX, VALKEY_SERVER, WHOLE_MODEL

# Virtual time makes many short-lived objects, and looking for cycles among them took a tenth of the run.
gc.set_threshold(50_000, 20, 20)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An `async def` test runs in virtual time."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}))
    return True


def pytest_terminal_summary(terminalreporter):
    # From the reports, since the tests may have run in other processes.
    reasons = {report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())}
    if reasons:
        terminalreporter.write_sep("!", f"TESTS WERE SKIPPED: {', '.join(sorted(reasons))}", red=True)


@pytest.fixture(autouse=True)
def nothing_crashes_in_the_background(caplog, monkeypatch):
    monkeypatch.delenv("PARTYWALL_SECRET", raising=False)
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def _require(what, present):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is missing")


@pytest.fixture(scope="session")
def needs_llama():
    _require("llama.cpp", LLAMA_SERVER.exists())
    _require("the model", FAST_MODEL.exists() and WHOLE_MODEL.exists())


@pytest.fixture(scope="session")
def needs_valkey():
    _require("Valkey", VALKEY_SERVER.exists())


@pytest.fixture(scope="session")
def needs_helm():
    _require("Helm", HELM.exists())


@pytest.fixture(scope="session")
def needs_nginx():
    _require("nginx", NGINX.exists())


@pytest.fixture(scope="session")
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    _require("Chromium", path)
    return path


@pytest.fixture
def sim_url():
    with serving(SimApp()) as url:
        yield url
