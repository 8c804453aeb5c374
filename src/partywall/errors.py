"""The one error that a command reports as a plain line with exit status 2."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and holds no secret."""
