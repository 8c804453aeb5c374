"""The simulated language model: words are tokens, and the next one depends on the context alone."""

import re
import zlib

from partywall.wire.words import WORDS

_TOKEN = re.compile(r" ?\w+| ?[^\w\s]|\s")
_LONGEST_PATTERN = 12


def tokenize(text: str) -> list[str]:
    return _TOKEN.findall(text)


def generate(prompt: list[str], count: int) -> list[str]:
    """Continue a pattern that has come round three times; otherwise write words that look random."""
    for period in range(1, _LONGEST_PATTERN + 1):
        pattern = prompt[-period:]
        if len(prompt) > 4 * period and prompt[-3 * period :] == pattern * 3 and not pattern[0].isspace():
            return (pattern * count)[:count]
    state = zlib.crc32("".join(prompt).encode())
    output = []
    for _ in range(count):
        output.append(" " + WORDS[state % len(WORDS)])
        state = zlib.crc32(output[-1].encode(), state)
    return output
