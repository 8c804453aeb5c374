"""Join the parts of a body without stalling the event loop."""

import asyncio
import io

_STEP_BYTES = 1 << 20


async def join(parts: list[bytes], size: int) -> bytes:
    """`size` is at least their total length. A small body does not suspend; a large one empties `parts`.

    `bytes.join` lets other threads run, but not this one's loop, and holds the body twice.
    """
    if size <= _STEP_BYTES or len(parts) < 2:
        return b"".join(parts)
    # Zeroed pages cost nothing until written, and BytesIO neither copies this buffer nor the result.
    whole = io.BytesIO(bytes(size))
    parts.reverse()
    copied = 0
    while parts:
        copied += whole.write(parts.pop())
        if copied >= _STEP_BYTES:
            copied = 0
            await asyncio.sleep(0)
    whole.truncate()
    return whole.getvalue()
