"""Work through many tenants without keeping the event loop from its frames."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
_SLICE = 8


async def in_slices(items: Iterable[T], rest: float = 0.0) -> AsyncIterator[list[T]]:
    remaining = iter(items)
    while part := list(islice(remaining, _SLICE)):
        yield part
        await asyncio.sleep(rest)
