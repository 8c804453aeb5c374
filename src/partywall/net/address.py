"""Where a server is, and whether it may be tested."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from partywall.errors import UserError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\x20-\x7e]*")


@dataclass(frozen=True)
class Address:
    tls: bool
    host: str
    port: int
    authority: str
    prefix: str

    @classmethod
    def parse(cls, url: str) -> "Address":
        """A trailing `/v1` is dropped, since each route's path has its own."""
        try:
            parts = urlsplit(url.strip())
            port = parts.port
        except ValueError:
            raise UserError("the URL is malformed; write it as http://host:port") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UserError("the URL must start with http:// or https:// and name a host")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise UserError("the URL must not hold credentials, a query or a fragment")
        if not re.fullmatch(r"[\x21-\x7e]+", parts.netloc + parts.path):
            raise UserError("the URL must be ASCII, with no spaces")
        tls = parts.scheme == "https"
        prefix = parts.path.rstrip("/").removesuffix("/v1")
        return cls(tls, parts.hostname, port or (443 if tls else 80), parts.netloc, prefix)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def require_permission(self, authorized: bool) -> None:
        if not (authorized or self.is_loopback):
            raise UserError(f"{self.host} is not this machine; pass --authorized if you operate it or may test it")

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"


def is_valid_header(name: str, value: str) -> bool:
    return bool(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value))
