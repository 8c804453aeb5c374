"""Look up the addresses of the backends that have `discover: dns`."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from partywall.gateway.events import warn
from partywall.net.dialing import is_out_of_descriptors
from partywall.policy.plan import Plan
from partywall.policy.replicas import Addresses, hosts_to_discover

LookUp = Callable[[str], Awaitable[frozenset[str]]]
_PATIENCE_SECONDS = 5.0
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


async def in_dns(host: str) -> frozenset[str]:
    """Returns the host's IPv4 addresses, or else its IPv6 ones, since a replica with both is still one engine."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno not in _NO_SUCH_NAME or is_out_of_descriptors():
            raise
        return frozenset()
    older = frozenset(str(each[4][0]) for each in found if each[0] == socket.AF_INET)
    return older or frozenset(str(each[4][0]) for each in found)


async def addresses_of(policies: list[Plan], known: Addresses, look_up: LookUp) -> Addresses:
    """A name that gets no answer keeps its `known` addresses, except those that have passed to another name."""

    async def one(host: str) -> frozenset[str] | None:
        try:
            return await asyncio.wait_for(look_up(host), _PATIENCE_SECONDS)
        except (OSError, UnicodeError) as error:
            warn("discovery_failed", host=host, cause=str(error) or "no answer")
            return None

    hosts, nothing = sorted({host for policy in policies for host in hosts_to_discover(policy)}), frozenset[str]()
    found = dict(zip(hosts, await asyncio.gather(*map(one, hosts)), strict=True))
    gained = nothing.union(*(each - known[host] for host, each in found.items() if each and known.get(host)))
    # A backend that is called by its name may still be in use at any address that it had.
    in_use = {each.address.host for policy in policies for each in policy.backends if not each.config.discover}
    kept = {host: each if host in in_use else each - gained for host, each in known.items()}
    return {host: kept.get(host, nothing) if each is None else each for host, each in found.items()}
