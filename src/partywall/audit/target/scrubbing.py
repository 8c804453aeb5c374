"""Quote a server without repeating the keys, salts and prompts that it may echo."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

_TELLING_STRETCH = 8


def scrubbed(text: str, private: list[Any]) -> str:
    """Returns the text as one short printable line, with every string in `private` hidden."""
    # Substrings are hidden too, since servers quote a key without its scheme, or cut a prompt short.
    text, values = text[:2000], [value for value in _strings(private) if len(value) > 4]
    hidden = [False] * len(text)
    for value in values:
        size = min(len(value), _TELLING_STRETCH)
        for start in range(len(text) - size + 1):
            if text[start : start + size] in value:
                hidden[start : start + size] = [True] * size
    runs = groupby(zip(hidden, text, strict=True), lambda pair: pair[0])
    text = "".join("[hidden]" if secret else "".join(c for _, c in run) for secret, run in runs)
    return re.sub(r"\s+", " ", "".join(c if c.isprintable() else " " for c in text))[:240].strip()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
