"""Secrets that a policy names by their environment variable."""

import os

from partywall.errors import UserError
from partywall.net.address import is_valid_header


def secret_from(variable: str, purpose: str, shortest: int = 1) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UserError(f"{variable} is not set; the policy needs it for {purpose}")
    if len(value) < shortest or not is_valid_header("x", value):
        raise UserError(f"{variable} must be printable ASCII, of {shortest} characters or more, for {purpose}")
    return value
