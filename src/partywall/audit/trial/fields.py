"""Read every number in a reply, even inside strings, since any of them may be a counter that tenants share."""

import re
import string
from collections.abc import Iterator

_PART = re.compile(r"[0-9A-Za-z]+(?:\.\d+)?", re.ASCII)
_DECIMAL = re.compile(r"[A-Za-z]*(\d{1,19}(?:\.\d{1,9})?)[A-Za-z]{0,2}", re.ASCII)
_HEX = re.compile(r"[0-9a-fA-F]{1,32}")
_MOST_PARTS = 8
_DIGITS = string.digits + string.ascii_letters
_WORD = re.compile(r"[a-z]+|.{1,3}|[\d.]+")


class Counters:
    """The last reply's numbers are kept, since the step of a shared counter counts other tenants' requests."""

    def __init__(self) -> None:
        self._previous: dict[str, float] = {}

    def step(self, name: str, value: float) -> float:
        previous, self._previous[name] = self._previous.get(name, value), value
        return float(value - previous)

    def read(self, name: str, value: float | str) -> Iterator[tuple[str, float]]:
        if not isinstance(value, str):
            yield name, float(value)
            yield f"{name}:step", self.step(name, value)
            return
        for position, part in enumerate(_PART.findall(value)[:_MOST_PARTS], 1):
            if decimal := _DECIMAL.fullmatch(part):
                yield from self.read(f"{name}:{position}", float(decimal[1]) if "." in part else int(decimal[1]))
            if _HEX.fullmatch(part):
                yield f"{name}:{position}:hex_step", self.step(f"{name}:{position}:hex", int(part, 16))
            if not _WORD.fullmatch(part):
                # A counter in any base, or one behind random digits, still moves the last digit by its step.
                step = self.step(f"{name}:{position}:last", _DIGITS.index(part[-1]))
                yield f"{name}:{position}:last_step", step % len(_DIGITS)
