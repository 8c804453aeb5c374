"""An engine that calls one of the client's tools, and then repeats the result."""

import asyncio
import contextlib
import json
import secrets
import threading

from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.net.server import Server
from partywall.sim.app import SimApp
from partywall.wire.dialect import objects
from tests.clients.replies import BY_ROUTE, Call


class Task:
    """One conversation, and what the engine saw of it. It keeps no text of the client's."""

    def __init__(self, has_tools):
        self.has_tools, self.nonce = has_tools, secrets.token_hex(6)
        self.prompt = f"Use a tool to echo {self.nonce}"
        self.result = f"echoed-{self.nonce}"
        self.answer = f"The tool said {self.result}, so the answer is {secrets.token_hex(4)}"
        self.finished = []
        """(route, streamed, salted) for each request that got the answer."""
        self.problem = ""

    def respond(self, route, body):
        results = list(_tool_results(body))
        if not self.has_tools or any(self.result in json.dumps(result) for result in results):
            self.finished.append((route, bool(body.get("stream")), bool(body.get("cache_salt"))))
            return self.answer
        if results:
            self.problem = f"the tool gave {json.dumps(results[-1])[:300]}"
            return "The tool failed."
        # The result is not in the command, so an error that quotes the command cannot pass for it.
        command = f"printf echoed-%s {self.nonce}"
        known = {
            "echo": {"text": self.nonce},
            "exec_command": {"cmd": command, "login": False},
            "Bash": {"command": command},
        }
        offered = [tool.get("function", tool).get("name") for tool in objects(body.get("tools"))]
        for name in known:
            if name in offered:
                return Call(name, known[name])
        self.problem = f"no known tool among {offered}"
        return "No tool."


def _tool_results(body):
    for item in objects(body.get("messages") or body.get("input")):
        if item.get("role") == "tool":
            yield item.get("content")
        elif item.get("type") == "function_call_output":
            yield item.get("output")
        else:
            yield from (b.get("content") for b in objects(item.get("content")) if b.get("type") == "tool_result")


class ToolEngine(SimApp):
    """Simulated, so it passes the canaries, except for requests that belong to `task`."""

    task = None

    async def _complete(self, exchange, dialect, body):
        task = self.task
        if not (task and dialect.name in BY_ROUTE and task.nonce in json.dumps(body)):
            await super()._complete(exchange, dialect, body)
            return
        reply, events = BY_ROUTE[dialect.name](body, task.respond(dialect.name, body))
        if not body.get("stream"):
            exchange.outlet.respond(200, JSON, json.dumps(reply).encode())
            return
        exchange.outlet.start(EVENT_STREAM)
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            exchange.outlet.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        exchange.outlet.end(b"data: [DONE]\n\n" if dialect.name == "chat" else b"")


@contextlib.contextmanager
def serving(app):
    """Serve `app` on loopback from a thread, and yield its URL."""
    loop, server = asyncio.new_event_loop(), Server(app)
    port = loop.run_until_complete(server.listen("127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        asyncio.run_coroutine_threadsafe(server.drain(1), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
