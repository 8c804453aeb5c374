"""One place, kept from everyone else between its holder's requests.

Invariant: the place goes back only after the last request has left it, and with the tag that this request left.
"""

from partywall.gateway.store.leases import Lease, Leases


class HeldLease:
    """This stands in for `Leases`, and lends one held place to requests that come one after the other."""

    def __init__(self, leases: Leases, lease: Lease) -> None:
        self._leases, self._lease = leases, lease
        self._tag = lease.previous_tag
        self._in_use = self._closed = False

    async def take(self, pool: str, among: range, tag: str = "", *, verified: bool = False) -> Lease:
        if self._in_use or self._closed:
            raise RuntimeError("a reservation serves one request at a time, until it is closed")
        self._in_use = True
        return Lease(pool, self._lease.index, self._tag)

    def leave(self, lease: Lease, tag: str = "") -> None:
        self._tag, self._in_use = tag, False
        if self._closed:
            self._leases.leave(self._lease, tag)

    def still_held(self, lease: Lease) -> bool:
        return self._leases.still_held(self._lease)

    def close(self) -> None:
        self._closed = True
        if not self._in_use:
            self._leases.leave(self._lease, self._tag)
