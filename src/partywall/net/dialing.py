"""Open a connection, and say whose fault it is if that fails."""

import asyncio
import errno
import ipaddress
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from partywall.net.address import Address
from partywall.net.kernel import EXHAUSTED
from partywall.net.response import ConnectError

_CONNECT_SECONDS = 5.0
_OUT_OF_PORTS = frozenset({errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAGAIN})
_NO_IPV6 = frozenset({errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.ENETUNREACH})

_P = TypeVar("_P", bound=asyncio.Protocol)


async def dial(where: Address, tls: ssl.SSLContext | None, protocol: Callable[[], _P]) -> _P:
    """Try each address in turn, since the loop's own attempts would merge their errors into one with no errno."""
    loop = asyncio.get_running_loop()
    failures: list[tuple[str, OSError]] = []
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            for host in await _resolve(where):
                try:
                    name = where.host if tls else None
                    return (await loop.create_connection(protocol, host, where.port, ssl=tls, server_hostname=name))[1]
                except ssl.SSLCertVerificationError as error:
                    raise ConnectError(f"its TLS certificate is not trusted ({error.verify_message})") from None
                except ssl.SSLError:
                    raise ConnectError("the TLS handshake failed") from None
                except OSError as error:
                    failures.append((host, error.with_traceback(None)))
    except TimeoutError:
        raise ConnectError("timed out connecting") from None
    raise explain(failures)


def explain(failures: list[tuple[str, OSError]]) -> ConnectError:
    # `localhost` names ::1 even on a machine with no IPv6, which says nothing about either side.
    errors = [error for host, error in failures if not (":" in host and error.errno in _NO_IPV6)]
    refused = bool(errors) and all(error.errno == errno.ECONNREFUSED for error in errors)
    local = any(error.errno in EXHAUSTED or error.errno in _OUT_OF_PORTS for error in errors)
    reason = (errors[-1] if errors else failures[-1][1]).strerror if failures else None
    return ConnectError(f"cannot connect ({reason or 'no address answered'})", refused, local)


async def _resolve(where: Address) -> list[str]:
    # RFC 6761 reserves these names, but a resolver would try each of its search domains after them.
    if where.host.endswith(".invalid"):
        raise ConnectError("its host name resolves to no address")
    try:
        ipaddress.ip_address(where.host)
    except ValueError:
        pass
    else:
        return [where.host]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(where.host, where.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ConnectError(f"cannot connect ({error.strerror})", local=is_out_of_descriptors()) from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def is_out_of_descriptors() -> bool:
    """Test for a free descriptor, since a resolver that gets none reports only an unknown name."""
    try:
        socket.socket().close()
    except OSError as error:
        return error.errno in EXHAUSTED
    return False
