"""The port on which gateways reach the scheduler."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from partywall.controls.shares.core.messages import CONTROL_PATH
from partywall.vllm.settings import CONTROL_VARIABLE, CannotIsolate

_MOST_BYTES = 1 << 20
_MOST_CONNECTIONS = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 10
    server: "ControlPort"

    def do_POST(self) -> None:
        size = self.headers.get("content-length", "")
        if self.path != CONTROL_PATH or not (size.isdecimal() and len(size) < 9 and int(size) <= _MOST_BYTES):
            self.send_error(400)
            return
        message = self.rfile.read(int(size))
        with self.server.lock:
            status, body = self.server.answer(message)
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since gateways poll several times a second and log what goes wrong themselves."""


class ControlPort(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], answer: Callable[[bytes], tuple[int, bytes]]) -> None:
        self.answer, self.lock = answer, threading.Lock()
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._places = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise CannotIsolate(f"cannot listen on {CONTROL_VARIABLE} (port {address[1]}): {error.strerror}") from None
        threading.Thread(target=self.serve_forever, name="partywall-control", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
