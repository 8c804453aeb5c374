"""`partywall audit` as a user runs it. Verdicts that rest on timing are tested in virtual time instead."""

import json
import os
import signal
import subprocess

import pytest

from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from tests.support.processes import KEYS, eventually, partywall, serving
from tools.servers import PARTYWALL, free_port


def test_audit_analyze_and_compare(sim_url, tmp_path):
    env = {"PARTYWALL_PROBER_BODY": '{"user": "private-label"}'}
    flags = (
        "--channels",
        "cache",
        "--max-trials",
        60,
        "--no-screens",
        "--header",
        "x-team: private-header",
        "--out",
        tmp_path,
    )
    flags += ("--prompt-tokens", 128)
    done = partywall("audit", f"{sim_url}/v1", *flags, env=env)
    assert done.returncode == 1, done.stderr
    assert all(word in done.stdout for word in ("Plan:", "SIMULATED", "LEAK", "cache/levels", "What to do"))
    written = done.stdout + "".join(path.read_text() for path in tmp_path.iterdir())
    assert not any(secret in written for secret in ("victim-key", "prober-key", "private-label", "private-header"))
    report = (tmp_path / "report.json").read_text()
    assert partywall("analyze", tmp_path / "trials.jsonl", "--out", tmp_path).returncode == 1
    assert (tmp_path / "report.json").read_text() == (tmp_path / "earlier-1/report.json").read_text() == report
    assert "ms x1.0" in partywall("compare", tmp_path / "earlier-1", tmp_path).stdout


def test_ctrl_c_still_gives_a_report(sim_url, tmp_path):
    command = [*PARTYWALL, "audit", sim_url, "--prompt-tokens", "64", "--no-screens", "--out", tmp_path]
    with subprocess.Popen(command, env=os.environ | KEYS, stdout=subprocess.DEVNULL) as process:
        trials = tmp_path / "trials.jsonl"
        eventually(lambda: trials.exists() and trials.read_text().count('"trial"') >= 3)
        process.send_signal(signal.SIGINT)
    channels = json.loads((tmp_path / "report.json").read_text())["channels"]
    assert sum(channel["trials"] for channel in channels) == trials.read_text().count('"type":"trial"')
    assert channels[-1]["verdict"] == "inconclusive"


def test_a_sham_victim_stays_off_the_server_and_load_reaches_it(tmp_path):
    sim, keys = SimApp(), []

    async def app(exchange):
        keys.append(exchange.headers["authorization"])
        await sim(exchange)

    with serving(app) as url:
        done = partywall(
            "audit", url, "--channels", "batching", "--sham", "--load", 4, "--max-trials", 30, "--out", tmp_path
        )
    assert "Sham run" in done.stdout
    assert keys.count("Bearer victim-key") < 10
    assert keys.count("Bearer prober-key") > 45


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["audit", "{closed}"], {}, "cannot connect"),
        (["audit", "{url}/wrong"], {}, "lists no models"),
        (["audit", "{url}", "--model", "other"], {}, "no model 'other'"),
        (["audit", "{url}"], {"PARTYWALL_PROBER_KEY": "wrong"}, "PARTYWALL_PROBER_KEY"),
        (["audit", "{url}"], {"PARTYWALL_VICTIM_BODY": "salt=1"}, "JSON object"),
        (["audit", "{url}", "--channels", "cahce"], {}, "did you mean cache"),
        (["audit", "{url}", "--alpha", "nan"], {}, "--alpha"),
        (["audit", "{url}", "--prompt-tokens", "9000"], {}, "context length"),
        (["analyze", "missing.csv"], {}, "cannot read missing.csv"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, env, cause, tmp_path):
    sim = SimApp()

    async def app(exchange):
        if "wrong" in exchange.headers.get("authorization", ""):
            return exchange.outlet.respond(401, JSON, b"{}")
        return await sim(exchange)

    with serving(app) as url:
        filled = [argument.format(url=url, closed=f"http://127.0.0.1:{free_port()}") for argument in arguments]
        done = partywall(*filled, env=env, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr
