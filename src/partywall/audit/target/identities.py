"""The operator's keys and the server's URL, from the command line and the environment."""

import os
import re
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import msgspec

from partywall.audit.settings import Identity
from partywall.errors import UserError
from partywall.net.address import Address, is_valid_header

_ROUTE_ENDING = re.compile(r"(?<!/)/((chat/)?completions|responses|messages|embeddings|(?<=v1/)models)/?$")
_FRAMING_HEADERS = {"host", "content-length", "content-type", "transfer-encoding", "connection"}
_EXPERIMENT_FIELDS = {
    "model",
    "messages",
    "prompt",
    "input",
    "stream",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "priority",
    "temperature",
}


def identities_from_environment(
    url: str, prober_url: str | None, headers: list[str], ca_file: Path | None, authorized: bool
) -> dict[str, Identity]:
    shared = dict(_header(line, "--header") for line in headers)
    urls = {"victim": url, "prober": prober_url or url}
    if any(os.environ.get(f"PARTYWALL_PEER_{part}") for part in ("KEY", "BODY", "HEADERS")):
        urls["peer"] = urls["prober"]
    return {
        role: _identity(f"PARTYWALL_{role.upper()}", own, shared, ca_file, authorized) for role, own in urls.items()
    }


def proxy_notes(url: str) -> list[str]:
    """Returns a note if the environment sets a proxy for this URL, since the audit ignores proxies."""
    address, proxies = Address.parse(url), getproxies()
    schemes = [scheme for scheme in ("https" if address.tls else "http", "all") if scheme in proxies]
    if not schemes or proxy_bypass(address.authority):
        return []
    return [
        f"{schemes[0].upper()}_PROXY is ignored, and the audit connects directly: "
        "a proxy's delays and buffering could hide a leak from the clock."
    ]


def _base_and_query(url: str) -> tuple[Address, str]:
    """Split a base URL, or the whole URL of a route, into the base address and the query."""
    base, mark, query = url.strip().partition("?")
    if not re.fullmatch(r"[\x21\x22\x24-\x7e]*", query):
        raise UserError("the URL's query must be ASCII, with no spaces and no fragment")
    return Address.parse(_ROUTE_ENDING.sub("", base)), mark + query


def _identity(prefix: str, url: str, shared: dict[str, str], ca_file: Path | None, authorized: bool) -> Identity:
    address, query = _base_and_query(url)
    address.require_permission(authorized)
    key = os.environ.get(f"{prefix}_KEY", "").strip()
    if not is_valid_header("authorization", key):
        raise UserError(f"{prefix}_KEY has characters that a header cannot carry")
    body = _json_object(f"{prefix}_BODY")
    if clash := body.keys() & _EXPERIMENT_FIELDS:
        raise UserError(f"{prefix}_BODY must not set {', '.join(sorted(clash))}, which the experiments set")
    source = f"{prefix}_HEADERS"
    own = dict(_header(f"{name}: {value}", source) for name, value in _json_object(source).items())
    return Identity(str(address), key, shared | own, body, str(ca_file) if ca_file else None, query)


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
