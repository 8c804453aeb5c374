"""The one error that a command reports as a plain line with exit status 2."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The message names the cause and holds no secret."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message, which is empty if no known name is close."""
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, list(known), 1))
