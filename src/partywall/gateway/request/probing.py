"""A hint that a tenant is probing: many requests with tiny outputs that begin alike and then differ."""

from collections import deque

from partywall.wire.shape import encode

_TINY_OUTPUT = 2
_RECENT = 64
_ALIKE = 32
_PREFIX_BYTES = 64


class ProbeWatch:
    """The watch keeps only hashes of prompts, and Python keys those anew in each process."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT)

    def looks_like_probing(self, prompt: object, tokens: int) -> bool:
        """Returns True once for each run of requests that look like probing."""
        if not 0 < tokens <= _TINY_OUTPUT:
            return False
        text = encode(prompt)
        prefix = hash(text[: min(_PREFIX_BYTES, len(text) // 2 // 8 * 8)])
        self._recent.append((prefix, hash(text)))
        if suspect := len({whole for start, whole in self._recent if start == prefix}) >= _ALIKE:
            self._recent.clear()
        return suspect
