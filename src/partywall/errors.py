"""The one error that a command reports as a plain line with exit status 2."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The user can put this error right. Its message names the cause and holds no secret."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a suggestion to append to a message, or an empty string if no known name is close."""
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, list(known), 1))
