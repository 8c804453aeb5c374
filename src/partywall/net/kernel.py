"""What the kernel knows about a socket and the event loop does not tell."""

import contextlib
import errno
import fcntl
import functools
import select
import socket
import struct
import sys
import termios
from collections.abc import Callable

EXHAUSTED = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})


def unacknowledged(descriptor: int) -> int | None:
    """Returns how many written bytes the peer has not acknowledged (SIOCOUTQ), or None if that is unknown."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
    return None


def readability(descriptor: int) -> Callable[[], object]:
    """Returns a function whose result is true when data, an EOF or an error is waiting."""
    poller = select.poll()
    if descriptor >= 0:  # The socket may have closed already.
        poller.register(descriptor, select.POLLIN)
    return functools.partial(poller.poll, 0)


def was_reset(sock: socket.socket) -> bool:
    try:
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
    except OSError:
        return True


def limit_unsent(sock: socket.socket, size: int) -> None:
    """Without this limit the kernel takes megabytes at a time, and a slow reader shows no progress in between."""
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size)
