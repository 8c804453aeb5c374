"""Join the parts of a large body without stalling the event loop."""

from asyncio import to_thread

LARGE_BYTES = 1 << 20
"""From this size on, `bytes.join` of exact `bytes` releases the GIL."""


async def join(parts: list[bytes]) -> bytes:
    return parts[0] if len(parts) == 1 else await to_thread(b"".join, parts)
