"""The operator's keys, from the environment."""

import os
from pathlib import Path

import msgspec

from partywall.audit.settings import Identity
from partywall.errors import UserError
from partywall.net.address import Address, is_valid_header

_FRAMING_HEADERS = {"host", "content-length", "content-type", "transfer-encoding", "connection"}
_EXPERIMENT_FIELDS = {
    "model",
    "messages",
    "prompt",
    "input",
    "stream",
    "max_tokens",
    "max_output_tokens",
    "priority",
    "temperature",
}


def identities_from_environment(
    url: str, prober_url: str | None, headers: list[str], ca_file: Path | None, authorized: bool
) -> dict[str, Identity]:
    victim_at, prober_at = Address.parse(url), Address.parse(prober_url or url)
    for address in (victim_at, prober_at):
        address.require_permission(authorized)
    shared = dict(_header(line, "--header") for line in headers)
    roles = {"victim": victim_at, "prober": prober_at}
    if any(os.environ.get(f"PARTYWALL_PEER_{part}") for part in ("KEY", "BODY", "HEADERS")):
        roles["peer"] = prober_at
    return {role: _identity(f"PARTYWALL_{role.upper()}", address, shared, ca_file) for role, address in roles.items()}


def _identity(prefix: str, address: Address, shared: dict[str, str], ca_file: Path | None) -> Identity:
    key = os.environ.get(f"{prefix}_KEY", "").strip()
    if not is_valid_header("authorization", key):
        raise UserError(f"{prefix}_KEY has characters that a header cannot carry")
    body = _json_object(f"{prefix}_BODY")
    if clash := body.keys() & _EXPERIMENT_FIELDS:
        raise UserError(f"{prefix}_BODY must not set {', '.join(sorted(clash))}, which the experiments set")
    source = f"{prefix}_HEADERS"
    own = dict(_header(f"{name}: {value}", source) for name, value in _json_object(source).items())
    return Identity(str(address), key, shared | own, body, str(ca_file) if ca_file else None)


def _json_object(variable: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(os.environ.get(variable) or "{}", type=dict[str, object])
    except msgspec.DecodeError:
        raise UserError(f'{variable} must be a JSON object, such as {{"name": "value"}}') from None


def _header(line: str, source: str) -> tuple[str, str]:
    name, colon, value = (part.strip() for part in line.partition(":"))
    if not (colon and is_valid_header(name, value)):
        raise UserError(f"{source} needs headers of the form 'Name: value', in ASCII on one line")
    if name.lower() in _FRAMING_HEADERS:
        raise UserError(f"{source} cannot set {name}")
    return name.lower(), value
