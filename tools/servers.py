"""Start real servers on loopback, and stop them by their own process ids."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tools.fetch import FAST_MODEL, LLAMA_SERVER, NGINX, VALKEY_SERVER

ISOLATING = ["--cache-ram", "0", "--no-kv-unified", "--no-cache-idle-slots"]
NGRAM_SIMPLE = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8"]
PARTYWALL = [sys.executable, "-m", "partywall"]
# Each process has its own ports, below those that the kernel hands out, so none is taken before its server starts.
_FIRST_PORT = 10_000 + 100 * (os.getpid() % 200)
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 100))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("all of this process's ports are in use")


def answers(port, path):
    try:
        if path is None:
            socket.create_connection(("127.0.0.1", port), 1).close()
        else:
            urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=2).close()
    except OSError:
        return False
    return True


class Running:
    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log
        self.url = f"http://127.0.0.1:{port}"

    def output(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")


@contextlib.contextmanager
def running(command, port, ready_path, core=None, env=None, patience=60, kind=Running):
    pinned = [] if core is None else ["taskset", "-c", str(core)]
    with tempfile.TemporaryFile() as log:
        arguments = [*pinned, *map(str, command)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | (env or {}))
        server = kind(process, port, log)
        try:
            deadline = time.monotonic() + patience
            while not answers(port, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{server.output()[-30_000:]}")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def llama(*flags, model=FAST_MODEL, core=None, context=8192):
    port = free_port()
    command = [LLAMA_SERVER, "-m", model, "--host", "127.0.0.1", "--port", port, "-c", context, "-t", 1]
    return running([*command, *flags], port, "/health", core)


def valkey(folder, *flags, port=None):
    port = port or free_port()
    return running(
        [VALKEY_SERVER, "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", "", *flags], port, None
    )


def balancer(engines, method="", core=None):
    """nginx in front of `engines`. `method` is one of its upstream directives; without one it goes in turn."""
    port, servers = free_port(), " ".join(f"server 127.0.0.1:{engine.port};" for engine in engines)
    # llama.cpp closes a connection after a stream, unannounced. An nginx that reused it would take the replica out.
    directives = f"""
        upstream engines {{ {method and method + ";"} {servers} }}
        server {{
          listen 127.0.0.1:{port};
          location / {{
            proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection close; proxy_buffering off;
          }}
        }}"""
    return nginx(directives, port, core)


@contextlib.contextmanager
def nginx(directives, port, core=None):
    """`directives` are those of its `http` block, and listen on `port`."""
    user = "user root;" if os.geteuid() == 0 else ""
    with tempfile.TemporaryDirectory() as folder:
        temporary = " ".join(
            f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (config := Path(folder) / "nginx.conf").write_text(f"""
            {user} daemon off; master_process off; pid {folder}/pid; events {{}}
            http {{ access_log off; {temporary}
              {directives}
            }}""")
        with running([NGINX, "-e", "stderr", "-c", config], port, None, core) as server:
            yield server


@contextlib.contextmanager
def llama_replicas(count, method, *flags, core=None):
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(llama(*flags, core=core, context=2048)) for _ in range(count)]
        yield stack.enter_context(balancer(engines, method, core))


def gateway(policy, *flags, core=None, env=None, ready_path="/ready", patience=60):
    port = free_port()
    return running([*PARTYWALL, "serve", policy, "--port", port, *flags], port, ready_path, core, env, patience)
