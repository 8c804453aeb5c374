"""Turn each backend with `discover: dns` into one backend for each of its addresses."""

from collections import Counter
from collections.abc import Mapping

from partywall.errors import UserError
from partywall.net.address import Address
from partywall.policy.plan import Plan
from partywall.policy.resolve import PolicyProblems, resolve
from partywall.policy.schema import Backend

Addresses = Mapping[str, frozenset[str]]
"""This maps a host name to its IP addresses."""


def hosts_to_discover(plan: Plan) -> set[str]:
    """If any backend uses discovery, all hosts are resolved, since another may lead to a discovered address."""
    backends = plan.policy.backends
    return {Address.parse(each.url).host for each in backends} if any(each.discover for each in backends) else set()


def with_replicas(plan: Plan, addresses: Addresses) -> Plan:
    """A backend that is left without an address gets one that cannot be reached."""
    policy = plan.policy
    replicas = {backend.name: _replicas(backend, addresses) for backend in policy.backends}
    # An engine that two backends claim could be neither's, so neither gets it.
    claims = Counter(_socket_of(each) for own in replicas.values() for each in own)
    for backend in policy.backends:
        own = [each for each in replicas[backend.name] if claims[_socket_of(each)] == 1]
        unreachable = backend.model_copy(update={"url": f"http://{backend.name}.invalid"})
        replicas[backend.name] = (own or [unreachable]) if backend.discover else [backend]
    if all(replicas[backend.name] == [backend] for backend in policy.backends):
        return plan
    tenants = [
        tenant.model_copy(update={"backends": [each.name for name in tenant.backends for each in replicas[name]]})
        if tenant.backends
        else tenant
        for tenant in policy.tenants
    ]
    backends = [replica for each in replicas.values() for replica in each]
    try:
        expanded = resolve(policy.model_copy(update={"backends": backends, "tenants": tenants}), plan.folder)
    except PolicyProblems as error:
        raise UserError(error.problems[0][1]) from None
    declared = {replica.name: backend for backend in policy.backends for replica in replicas[backend.name]}
    for member in expanded.backends:
        member.group, member.declared_url = declared[member.name].name, declared[member.name].url
    return expanded


def is_one_engine(one: Address, other: Address, addresses: Addresses) -> bool:
    """Two names that share an IP address do not count as one engine, since a proxy there may serve two engines."""
    is_alias = one.host in addresses.get(other.host, ()) or other.host in addresses.get(one.host, ())
    return (is_alias or one.host == other.host) and (one.port, one.prefix) == (other.port, other.prefix)


def _socket_of(backend: Backend) -> tuple[str, int]:
    url = Address.parse(backend.url)
    return url.host, url.port


def _replicas(backend: Backend, addresses: Addresses) -> list[Backend]:
    url, found = Address.parse(backend.url), []
    for address in sorted(addresses.get(url.host, ())):
        host = f"[{address}]" if ":" in address else address
        own = {
            "name": f"{backend.name}@{address.replace(':', '-')}",
            "url": f"http://{host}:{url.port}{url.prefix}",
            "control": backend.control and f"{host}:{backend.control.rpartition(':')[2]}",
        }
        found.append(backend.model_copy(update=own))
    return found
