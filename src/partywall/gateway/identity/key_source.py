"""Fetch an issuer's key set: from a file, from a URL, or by OIDC discovery. No error quotes what was fetched."""

import asyncio
import contextlib
import ipaddress
import json
import socket
import string
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from partywall import __version__
from partywall.errors import UserError
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import NetworkError, Response
from partywall.policy.schema import Jwt
from partywall.textfile import read_text

_HEADERS = {"user-agent": f"partywall/{__version__}", "accept": "application/json, application/jwk-set+json"}
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 3
_MOST_BYTES = 1 << 20
_MOST_CLIENTS = 8
_FETCH_SECONDS = 10
_REDISCOVER_SECONDS = 300


class KeySource:
    def __init__(self, config: Jwt, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._clients: dict[Address, Client] = {}
        self._discovered: str | None = None
        self._discovered_at = 0.0

    async def fetch(self) -> list[object]:
        """Returns the members of the key set, unchecked."""
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                keys = (await self._key_set()).get("keys")
            if not isinstance(keys, list):
                raise UserError("it is not a key set")
        except (UserError, NetworkError, TimeoutError) as error:
            self._discovered = None  # The keys may have moved.
            raise UserError(f"cannot load the JWKS: {str(error) or 'no answer'}") from None
        return keys

    async def _key_set(self) -> dict[str, Any]:
        if not self._discovered or now() - self._discovered_at >= _REDISCOVER_SECONDS:
            source, origin = self._config.source, None
            if "://" in source:
                document, origin = await self._get(source)
            else:
                document = _parse(read_text(self._folder / source))
            if self._config.jwks is not None and ("keys" in document or "jwks_uri" not in document):
                return document
            self._discovered, self._discovered_at = self._jwks_uri(document, origin), now()
        return (await self._get(self._discovered))[0]

    def _jwks_uri(self, discovery: dict[str, Any], origin: Address | None) -> str:
        if discovery.get("issuer") != self._config.issuer:
            raise UserError("the discovery document names another issuer; `issuer` must match it exactly")
        if not isinstance(url := discovery.get("jwks_uri"), str):
            raise UserError("the discovery document has no jwks_uri")
        _check_step(origin, _address(url), "jwks_uri")
        return url

    async def _get(self, url: str) -> tuple[dict[str, Any], Address]:
        """Returns the document, and the address that served it after any redirects."""
        address = _address(url)
        for _ in range(1 + _MOST_REDIRECTS):
            response = await self._client(address).request("GET", _target(url), _HEADERS, silence=_FETCH_SECONDS)
            with contextlib.closing(response):
                if response.status == 200:
                    return _parse(await _body(response)), address
            if response.status not in _REDIRECTS or "location" not in response.headers:
                raise UserError(f"HTTP {response.status}")
            try:
                url = urljoin(url, response.headers["location"])
            except ValueError:
                raise UserError("a redirect is malformed") from None
            origin, address = address, _address(url)
            if origin.tls and not address.tls:
                raise UserError("a redirect leads from https to http")
            _check_step(origin, address, "a redirect")
        raise UserError("too many redirects")

    def _client(self, address: Address) -> Client:
        # Clients are kept, because making one loads the trusted certificates, and that stalls every request.
        if address not in self._clients:
            if len(self._clients) >= _MOST_CLIENTS:
                self._clients.clear()
            ca_file = self._config.ca_file
            self._clients[address] = Client(address, self._folder / ca_file if ca_file else None)
        return self._clients[address]


def _address(url: str) -> Address:
    address = Address.parse(url.partition("#")[0].partition("?")[0])
    try:
        address.host.encode("idna")  # The resolver does this too, and its error would end the refresh task.
    except UnicodeError:
        raise UserError("a host name is malformed") from None
    return replace(address, prefix="")


def _target(url: str) -> str:
    parts = urlsplit(url.strip())
    query = quote(parts.query, safe=string.punctuation, errors="replace")
    return (parts.path or "/") + (f"?{query}" if query else "")


def _check_step(origin: Address | None, target: Address, what: str) -> None:
    if not (target.tls or target.is_loopback):
        raise UserError(f"{what} must be https")
    if origin and not _is_local(origin) and _is_local(target):
        raise UserError(f"{what} leads from a remote host to this machine")


def _is_local(address: Address) -> bool:
    """This is wider than `is_loopback`: the resolver also takes `127.1`, `0.0.0.0` and `a.localhost` as local."""
    host = address.host.rstrip(".")
    with contextlib.suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified


async def _body(response: Response) -> bytearray:
    body = bytearray()
    while piece := await response.read():
        body += piece[1]
        if len(body) > _MOST_BYTES:
            raise UserError(f"the reply is larger than {_MOST_BYTES >> 20} MB")
    return body


def _parse(text: str | bytearray) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict):
            return document
    raise UserError("it is not a JSON object")
