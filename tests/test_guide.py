"""The guide's commands, in its order, on the simulated engine. Settings are added only to keep the runs short."""

import re
import shlex
from pathlib import Path

from devtools.servers import PARTYWALL, free_port, running
from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.shares.core.prices import LATE_REQUEST_BITS, decision_bits
from tests.support.processes import partywall

GUIDE = (Path(__file__).parent.parent / "docs/guide.md").read_text()
SHORTER = {
    "audit": ["--max-trials", 3, "--no-screens"],
    "calibrate": ["--max-seconds", 3],
    "cost": ["--seconds", 5],
}
INCONCLUSIVE = 3


def test_the_guides_commands_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", "a secret of sixteen characters")
    monkeypatch.chdir(tmp_path)
    engine, front, keys = free_port(), free_port(), {}
    text = GUIDE.replace("8000", str(engine)).replace("8400", str(front)).replace("9400", str(free_port()))
    commands = [shlex.split(line)[1:] for line in re.findall(r"^partywall .*", text, re.MULTILINE)]
    rows = (f"{n / 100},{name},900,40\n" for n, name in enumerate(["agent", "rag", "chat", *["web"] * 17] * 25))
    Path("traffic.csv").write_text(re.search("columns `(.*?)`", GUIDE)[1] + "\n" + "".join(rows))

    def run(command):
        env = {"PARTYWALL_VICTIM_KEY": keys["agent"], "PARTYWALL_PROBER_KEY": keys["web"]} if keys else {}
        done = partywall(*command, *SHORTER.get(command[0], ()), env=env)
        assert done.returncode == (INCONCLUSIVE if command[0] in ("audit", "compare") else 0), done.stderr
        if command[0] == "init":
            keys.update(re.findall(r"(\w+): (pw-\S+)", done.stdout))
            # The simulated engine has its control connection on its one port.
            written = Path("policy.yaml").read_text().replace(f":{engine + 1}", f":{engine}")
            Path("policy.yaml").write_text(written.replace("    control:", "    canary_kb: 1\n    control:"))

    serving = [command[0] for command in commands].index("serve")
    with running([PARTYWALL[0], "-m", "partywall.sim", "--shares", "--port", engine], engine, "/health"):
        for command in commands[:serving]:
            run(command)
        with running([*PARTYWALL, *commands[serving]], front, "/ready", patience=200):
            for command in commands[serving + 1 :]:
                run(command)


def test_the_worked_budget_has_the_real_prices():
    on_time, stall = millibits(ON_TIME_BITS) / 1000, decision_bits(8000, 86_400_000_000, 1)
    assert all(text in GUIDE for text in (f"{on_time} bit", f"{LATE_REQUEST_BITS:.0f} bits", f"about {stall:.0f} bits"))
    assert 100_000 * on_time + 300 * LATE_REQUEST_BITS < 6000 and 140 * stall < 4000
