"""A relay between the gateway and the engine, which keeps what the engine sent."""

import contextlib
import socket
import socketserver
import threading


def _copy(source, target, copied):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            copied.extend(data)
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def tapped(engine_port):
    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", engine_port)) as engine:
                threading.Thread(target=_copy, args=(self.request, engine, bytearray()), daemon=True).start()
                _copy(engine, self.request, self.server.from_engine)

    class Tap(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Tap(("127.0.0.1", 0), Relay) as tap:
        tap.port, tap.from_engine = tap.server_address[1], bytearray()
        threading.Thread(target=tap.serve_forever, daemon=True).start()
        try:
            yield tap
        finally:
            tap.shutdown()
