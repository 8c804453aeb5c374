"""The guide's commands, in their order, on the simulated engine. Settings are added only to keep the runs short."""

import contextlib
import http.client
import json
import re
import shlex
import time
from pathlib import Path

from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.shares.core.prices import LATE_REQUEST_BITS, share_slip_bits
from tests.support.processes import partywall
from tests.support.shares import replace_measured_ticks
from tools.servers import PARTYWALL, free_port, running

GUIDE = (Path(__file__).parents[1] / "docs/guide.md").read_text()
SHORTER = {
    "audit": [
        *("--max-trials", 3, "--no-screens", "--channels", "cache", "--max-replicas", 1),
        *("--prompt-tokens", 200, "--total-seconds", 4),
    ],
    "calibrate": ["--max-seconds", 1, "--force"],
    "cost": ["--seconds", 2],
}
INCONCLUSIVE = 3


def wait_for_chat(port, key):
    """The audit needs only this route. `/ready` would wait for the canaries of every route."""
    body = json.dumps({"model": "simulated", "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1})
    for _ in range(800):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/v1/chat/completions", body, {"authorization": f"Bearer {key}"})
            if (status := connection.getresponse().status) == 200:
                return
        time.sleep(0.25)
    raise AssertionError(f"the chat route still answers {status}")


def test_the_guides_commands_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", "a secret of sixteen characters")
    monkeypatch.chdir(tmp_path)
    ports, keys = {usual: free_port() for usual in ("8000", "8100", "8400", "9400")}, {}
    text, policy = re.sub("|".join(ports), lambda found: str(ports[found[0]]), GUIDE), Path("policy.yaml")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^partywall .*", text, re.MULTILINE)]
    rows = (f"{n / 5},{name},900,40\n" for n, name in enumerate(["agent", "rag", "chat", *["web"] * 17] * 25))
    Path("traffic.csv").write_text(re.search(r"columns\s`(.*?)`", GUIDE)[1] + "\n" + "".join(rows))

    def run(command):
        env = {"PARTYWALL_VICTIM_KEY": keys["agent"], "PARTYWALL_PROBER_KEY": keys["rag"]} if keys else {}
        done = partywall(*command, *SHORTER.get(command[0], ()), env=env)
        has_a_verdict = command[0] in ("audit", "compare") or "--audit" in command
        assert done.returncode == (INCONCLUSIVE if has_a_verdict else 0), done.stderr
        if command[0] == "calibrate":
            replace_measured_ticks(policy)
        if command[0] == "init":
            keys.update(re.findall(r"(\w+): (pw-\S+)", done.stdout))
            # The simulated engine has its control connection on its one port.
            written = re.sub("control: .*", f'control: "127.0.0.1:{ports["8100"]}"', policy.read_text())
            policy.write_text(written.replace("    url:", "    canary_kb: 1\n    url:"))

    serving = [command[0] for command in commands].index("serve")
    with contextlib.ExitStack() as stack:
        for port, flags in ((ports["8000"], []), (ports["8100"], ["--shares"])):
            stack.enter_context(running([PARTYWALL[0], "-m", "partywall.sim", *flags, "--port", port], port, "/health"))
        for command in commands[:serving]:
            run(command)
        stack.enter_context(running([*PARTYWALL, *commands[serving]], ports["8400"], "/health"))
        wait_for_chat(ports["8400"], keys["agent"])
        for command in commands[serving + 1 :]:
            run(command)

    assert commands[-1] == ["check", "policy.yaml", "--audit", "after", "--out", "review"]
    review = Path("review/review.html").read_text()
    assert "runs on the engine named “private”" in review and not any(key in review for key in keys.values())


def test_the_guide_is_short_and_has_few_terms():
    assert len(GUIDE.split()) < 1500 and len(re.findall(r"(?<!\*)\*[\w ]+\*(?!\*)", GUIDE)) <= 8


def test_the_worked_budget_has_the_real_prices():
    on_time, slip = millibits(ON_TIME_BITS) / 1000, share_slip_bits(131_072)
    assert all(price in GUIDE for price in [f"{on_time} bit", f"{LATE_REQUEST_BITS:.0f} bits", f"{slip:.0f} bits"])
    assert 100_000 * on_time + 190 * slip < 10_000
