"""The scheduler's environment."""

import os

from partywall.controls.core.plugin import SECRET_VARIABLE, SHORTEST_SECRET
from partywall.controls.shares.seal import Seal

CONTROL_VARIABLE = "PARTYWALL_CONTROL"


class CannotIsolate(RuntimeError):
    pass


def control_address(rank: int) -> tuple[str, int]:
    """Each data-parallel rank has the next port."""
    host, _, port = os.environ.get(CONTROL_VARIABLE, "").strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) + rank < 65536):
        raise CannotIsolate(f"set {CONTROL_VARIABLE} to the HOST:PORT that the policy gives as the backend's `control`")
    return host.strip("[]"), int(port) + rank


def seal() -> Seal:
    if len(secret := os.environ.get(SECRET_VARIABLE, "").strip()) < SHORTEST_SECRET:
        raise CannotIsolate(f"set {SECRET_VARIABLE} to the gateway's, of {SHORTEST_SECRET} characters or more")
    return Seal(secret.encode())
