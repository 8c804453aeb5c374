"""Secrets that a policy names by their environment variable or their file."""

from pathlib import Path

from partywall.errors import UserError
from partywall.net.address import is_valid_header
from partywall.policy.schema import Secret


def secret_from(source: Secret | str, purpose: str, shortest: int = 1, folder: Path = Path()) -> str:
    source = Secret(env=source) if isinstance(source, str) else source
    name, fault = (folder / source.file, "missing, empty or unreadable") if source.file else (source.env, "not set")
    if not (value := source.read(folder)):
        raise UserError(f"{name} is {fault}; the policy needs it for {purpose}")
    if len(value) < shortest or not is_valid_header("x", value):
        raise UserError(f"{name} must be printable ASCII, of {shortest} characters or more, for {purpose}")
    return value
