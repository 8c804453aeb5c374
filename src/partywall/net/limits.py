"""What the server allows its clients."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectionLimits:
    head_bytes: int = 64 << 10
    headers: int = 128
    body_bytes: int = 32 << 20
    unread_bytes: int = 64 << 20
    """A stream is cut once this much of it is unsent. An application that wants less watches `Outlet.unread`."""
    connections: int = 16384
    """This caps owned connections, up to a quarter of the descriptors, since each needs another for its engine."""
    anonymous: int = 4096
    """This caps connections with no owner, up to an eighth of the descriptors. As many again may be uncounted."""
    uncounted_seconds: float = 1
    """A new connection has this long to show its key before it counts as anonymous."""
    anonymous_per_address: int = 2048
    anonymous_with_large_heads: int = 256
    head_seconds: float = 10
    body_seconds: float = 60
    idle_seconds: float = 75
    unread_seconds: float = 60
    """A client that reads nothing of its reply for this long is disconnected."""
    linger_seconds: float = 5
    half_close_seconds: float = 0.1
    """An EOF this soon after a whole request is a half-close, and gets the reply. A later one is a hang-up."""
    probe_seconds: float = 1
