"""The command line and in-thread servers, for tests that use real sockets."""

import asyncio
import contextlib
import http.client
import json
import os
import subprocess
import threading
import time
import urllib.error
import urllib.request

from partywall.net.server import Server
from tests.support.world import CHAT
from tools.servers import PARTYWALL

KEYS = {"PARTYWALL_VICTIM_KEY": "victim-key", "PARTYWALL_PROBER_KEY": "prober-key", "COLUMNS": "200"}


def partywall(*arguments, env=None, cwd=None):
    command = [*PARTYWALL, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | KEYS | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=280
    )


@contextlib.contextmanager
def serving(app, limits=None, tls=None):
    loop, server = asyncio.new_event_loop(), Server(app, limits)
    port = loop.run_until_complete(server.listen("127.0.0.1", 0, tls))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    finally:
        asyncio.run_coroutine_threadsafe(server.drain(0), loop).result(10)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def write_policy(folder, document, url=None):
    if url:
        document["backends"][0]["url"] = url
    path = folder / "policy.yaml"
    path.write_text(json.dumps(document, indent=1))
    return path


def post(url, who, body, path=CHAT, context=None, key=None):
    """(status, headers, body); status 0 if the connection broke."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"authorization": f"Bearer {key or f'{who}-key'}", "content-type": "application/json"}
    request = urllib.request.Request(url + path, data, headers)
    try:
        with urllib.request.urlopen(request, timeout=60, context=context) as response:
            return response.status, response.headers, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.headers, error.read()
    except (OSError, http.client.HTTPException):
        return 0, {}, b""


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
