"""The leaks that canaries have found, by engine and route. They outlive the backend that found them."""

from typing import NamedTuple

from partywall.net.address import Address
from partywall.policy.replicas import Addresses


class CheckSize(NamedTuple):
    """A smaller check can pass an engine on which this one finds a leak."""

    canary_kb: float
    replicas: int

    def covering(self, *others: "CheckSize") -> "CheckSize":
        sizes = (self, *others)
        return CheckSize(max(size.canary_kb for size in sizes), max(size.replicas for size in sizes))


class Leaks:
    def __init__(self) -> None:
        self._found: dict[tuple[Address, str], CheckSize] = {}
        self._addresses: dict[str, frozenset[str]] = {}

    def learn(self, addresses: Addresses) -> None:
        self._addresses |= addresses

    def add(self, engine: Address, route: str, size: CheckSize) -> None:
        self._found[engine, route] = size.covering(*self.sizes(engine, route))

    def remove(self, engine: Address, route: str) -> None:
        for key in self._keys(engine, route):
            del self._found[key]

    def sizes(self, engine: Address, route: str) -> list[CheckSize]:
        """Of the checks that found this route to leak."""
        return [self._found[key] for key in self._keys(engine, route)]

    def _keys(self, engine: Address, route: str) -> list[tuple[Address, str]]:
        return [key for key in self._found if key[1] == route and self.is_one_engine(key[0], engine)]

    def is_one_engine(self, one: Address, other: Address) -> bool:
        # Two names with one address may be a proxy before two engines.
        return (one.port, one.prefix) == (other.port, other.prefix) and (
            one.host == other.host
            or one.host in self._addresses.get(other.host, ())
            or other.host in self._addresses.get(one.host, ())
        )
