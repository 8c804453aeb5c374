"""The guides' commands, in their order, on the simulated engine. Settings are added only to keep the runs short."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest

from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.shares.core.prices import LATE_REQUEST_BITS, share_slip_bits
from tests.support.processes import partywall
from tests.support.shares import replace_measured_ticks
from tools.servers import PARTYWALL, free_port, running

GUIDE, FLEET_GUIDE = ((Path(__file__).parents[1] / f"docs/{name}.md").read_text() for name in ("guide", "fleet-guide"))
SHORTER = {
    "audit": ["--max-trials", 3, "--no-screens", "--channels", "cache", "--max-replicas", 1, "--prompt-tokens", 200],
    "calibrate": ["--max-seconds", 3, "--force"],
    "cost": ["--seconds", 5],
}
INCONCLUSIVE = 3


@pytest.mark.parametrize(
    ("guide", "senders"),
    [(GUIDE, ["agent", "rag", "chat", *["web"] * 17]), (FLEET_GUIDE, ["clinic", "legal", *["blog"] * 18])],
    ids=["one engine", "a fleet"],
)
def test_a_guides_commands_run(guide, senders, tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", "a secret of sixteen characters")
    monkeypatch.chdir(tmp_path)
    ports, keys = {usual: free_port() for usual in ("8000", "8100", "8400", "9400")}, {}
    text = re.sub("|".join(ports), lambda found: str(ports[found[0]]), guide)
    commands = [shlex.split(line)[1:] for line in re.findall(r"^partywall .*", text, re.MULTILINE)]
    rows = (f"{n / 5},{name},900,40\n" for n, name in enumerate(senders * 25))
    Path("traffic.csv").write_text(re.search(r"columns\s`(.*?)`", guide)[1] + "\n" + "".join(rows))
    # The simulated engine has its control connection on its one port.
    if policy := re.search("```yaml\n(.*?)```", text, re.DOTALL):
        Path("policy.yaml").write_text(policy[1].replace(':8001"', f':{ports["8000"]}", canary_kb: 1'))

    def run(command):
        env = {"PARTYWALL_VICTIM_KEY": keys["agent"], "PARTYWALL_PROBER_KEY": keys["web"]} if keys else {}
        done = partywall(*command, *SHORTER.get(command[0], ()), env=env)
        assert done.returncode == (INCONCLUSIVE if command[0] in ("audit", "compare") else 0), done.stderr
        if command[0] == "calibrate":
            replace_measured_ticks(Path("policy.yaml"))
        if command[0] == "init":
            keys.update(re.findall(r"(\w+): (pw-\S+)", done.stdout))
            written = Path("policy.yaml").read_text().replace(f":{ports['8000'] + 1}", f":{ports['8000']}")
            Path("policy.yaml").write_text(written.replace("    control:", "    canary_kb: 1\n    control:"))

    serving = [command[0] for command in commands].index("serve")
    with contextlib.ExitStack() as stack:
        for port, flags in ((ports["8000"], ["--shares"]), (ports["8100"], [])):
            stack.enter_context(running([PARTYWALL[0], "-m", "partywall.sim", *flags, "--port", port], port, "/health"))
        for command in commands[:serving]:
            run(command)
        stack.enter_context(running([*PARTYWALL, *commands[serving]], ports["8400"], "/ready", patience=200))
        for command in commands[serving + 1 :]:
            run(command)


def test_the_first_guide_is_short_and_has_few_terms():
    assert len(GUIDE.split()) < 1500 and len(re.findall(r"(?<!\*)\*\w+\*(?!\*)", GUIDE)) <= 8


def test_the_worked_budget_has_the_real_prices():
    on_time, slip = millibits(ON_TIME_BITS) / 1000, share_slip_bits(131_072)
    assert all(
        price in FLEET_GUIDE for price in [f"{on_time} bit", f"{LATE_REQUEST_BITS:.0f} bits", f"{slip:.0f} bits"]
    )
    assert 100_000 * on_time + 190 * slip < 10_000
