"""Run real client programs through the gateway, against a scripted engine."""

import argparse
import contextlib
import fcntl
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from partywall.sim.app import MODEL
from partywall.wire.shape import object_or_empty
from tests.clients.engine import Task, ToolEngine, serving
from tests.clients.install import install, version
from tests.clients.programs import CLIENTS, Case, Failure
from tools import servers

UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
ROW = "{:<12} {:<8} {:<10} {:<9} {:<9} {:<7} {}"
POLICY = """
serving_isolation_policy:
  caching: {{unsalted_caches: allowed}}
  scheduling: {{sensitive_tenants: shared}}
  timing: {{quantum: 20ms, first_token: 200ms, per_prompt_kb: 2ms, per_token: 5ms}}
backends:
  - {{name: scripted, url: "{url}", engine: vllm}}
tenants:
  - {{name: ordinary, keys: [{{env: ORDINARY_KEY}}]}}
  - {{name: padded, sensitive: true, scheduling: {{max_tokens: 4096}}, keys: [{{env: PADDED_KEY}}]}}
store: partywall.db
"""


def can_unshare():
    return shutil.which("unshare") and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def raise_loopback():
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def remarks(log):
    """What the access log says was dropped or refused. Some clients pass by retrying with fewer fields."""
    found = set()
    for entry in map(object_or_empty, log.encode().splitlines()):
        names = entry.get("dropped") or []
        found.update(map(str.strip, names.split(",") if isinstance(names, str) else names))
        if entry.get("route") and entry.get("outcome", "ok") != "ok":
            found.add(f"[{entry['outcome']}]")
    return sorted(found)


def fault(run, case, task, salted):
    """Why the case failed, or an empty string."""
    try:
        shown = run(case)
    except Failure as failure:
        return " ".join(str(failure).split())
    if not task.finished:
        return task.problem or "the engine never saw the tool's result"
    if (case.route, case.stream) not in [seen[:2] for seen in task.finished] and not salted:
        return f"the client used another route or mode: {json.dumps(task.finished)}"
    if salted and not all(route == case.route and salt for route, _, salt in task.finished):
        return f"a request had no salt, or took another route: {json.dumps(task.finished)}"
    return "" if task.answer in shown else f"the client showed {shown[-300:]!r}"


def run_all(names, direct):
    engine, faults, total = ToolEngine(), [], 0
    keys = {tenant: secrets.token_hex(24) for tenant in (["direct"] if direct else ["ordinary", "padded"])}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url, log = stack.enter_context(serving(engine)), lambda: ""
        if not direct:
            (policy := folder / "policy.yaml").write_text(POLICY.format(url=url))
            env = {f"{tenant.upper()}_KEY": key for tenant, key in keys.items()}
            gateway = stack.enter_context(servers.gateway(policy, "--access-log", env=env))
            url, log = gateway.url, gateway.output
        print(ROW.format("client", "version", "route", "reply", "tenant", "result", "dropped, [refused]"))
        for name in names:
            client, home = CLIENTS[name], folder / name
            home.mkdir()
            with client.session(home) as run:
                for route, stream, tenant in itertools.product(client.routes, client.streams, keys):
                    task = engine.task = Task(client.has_tools)
                    logged = len(log())
                    why = fault(run, Case(url, keys[tenant], MODEL, route, stream, task.prompt), task, not direct)
                    time.sleep(0.1)  # The access log is written after the reply.
                    cells = [name, version(name), route, "streamed" if stream else "plain", tenant]
                    dropped = ", ".join(remarks(log()[logged:]))
                    print(ROW.format(*cells, "FAILED" if why else "ok", dropped).rstrip(), flush=True)
                    faults += [f"{' '.join(cells)}: {why}"] if why else []
                    total += 1
    print("", *faults, f"{total - len(faults)} of {total} passed", sep="\n")
    return 1 if faults else 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CLIENTS)}; all by default")
    parser.add_argument("--direct", action="store_true", help="leave out the gateway")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = list(dict.fromkeys(options.names or CLIENTS))
    if unknown := [name for name in names if name not in CLIENTS]:
        parser.error(f"no such client: {', '.join(unknown)}")
    if options.unshared:
        raise_loopback()
    else:
        for name in names:
            install(name)
        if can_unshare():
            os.execvp("unshare", [*UNSHARE, sys.executable, "-m", "clients", "--unshared", *sys.argv[1:]])
        print("unshare is not available, so the clients keep this machine's network.", file=sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run_all(names, options.direct)


if __name__ == "__main__":
    sys.exit(main())
