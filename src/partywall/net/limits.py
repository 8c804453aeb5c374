"""What the server allows its clients."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectionLimits:
    head_bytes: int = 64 << 10
    headers: int = 128
    body_bytes: int = 32 << 20
    unread_bytes: int = 64 << 20
    """Of a stream. A backstop: an application that wants less watches `Outlet.unread`."""
    connections: int = 16384
    """Of those with an owner. At most a quarter of the process's descriptors: each needs another for its engine."""
    anonymous: int = 4096
    """Connections with no owner yet. At most an eighth of the descriptors, and as many again may be uncounted."""
    uncounted_seconds: float = 1
    """The time that a new connection has to show its key before it counts as anonymous."""
    anonymous_per_address: int = 2048
    anonymous_with_large_heads: int = 256
    head_seconds: float = 10
    body_seconds: float = 60
    idle_seconds: float = 75
    unread_seconds: float = 60
    """How long a client may take no piece of its reply."""
    linger_seconds: float = 5
    half_close_seconds: float = 0.1
    """An EOF this soon after a whole request asks for the reply. A later one is a hang-up."""
    probe_seconds: float = 1
