"""What a store must do. Amounts are integers, and times are seconds since 1970.

Invariants: within a period an account never grants more than its limit; a period ends only when its
own stored end has passed, so neither a clock set back nor a changed policy refills anything.

A period that would end over twice its own length from now began under another clock. Its end is displaced to one length
from now, and what was used stays. The displaced end holds again if the clock comes back to it.
"""

from typing import NamedTuple, Protocol

from partywall.errors import UserError
from partywall.gateway.store.leases import Leases

FORMAT = 1
TIMEOUT_SECONDS = 1.0


class StoreError(UserError):
    """The store cannot be trusted just now. The message never holds its password."""


class Balance(NamedTuple):
    used: int = 0
    ends_at: float = 0.0


class Draw(NamedTuple):
    account: str
    wanted: int
    limit: int
    period: float
    now: float
    known: Balance = Balance()
    """This is the balance that this process last saw, which a store uses if it has lost the account."""


class Heartbeat(NamedTuple):
    clock: float | None = None
    """This is the store's own time, or None if the store uses this process's clock."""
    data_lost: bool = False


class Store(Protocol):
    async def open(self, serving: bool) -> None:
        """Check the format. With `serving`, create what is missing, and return once the store can be used."""

    async def secret(self) -> bytes: ...

    async def draw(self, draw: Draw) -> tuple[int, Balance]:
        """Atomically grant as much of `wanted` as the limit allows. Waits while the store recovers from a loss."""

    async def give_back(self, account: str, amount: int, ends_at: float) -> None:
        """Return `amount` to the account, but only if it is still in the period that ends at `ends_at`."""

    async def restore(self, known: dict[str, Balance]) -> None:
        """Raise each account to what this process saw, if it is lower. Call this after a heartbeat with `data_lost`."""

    async def balances(self, accounts: list[str]) -> list[Balance]: ...

    async def report_credit(self, credit: dict[str, Balance]) -> None:
        """Record how much of each balance this process has drawn and not used. It is kept until `ends_at`."""

    async def credit(self, accounts: list[str]) -> list[list[Balance]]:
        """Returns, for each account, the unused credit that each process last reported."""

    async def reset(self, account: str, now: float) -> None: ...

    async def heartbeat(self, fingerprint: str) -> Heartbeat:
        """Raises a `StoreError` if the store cannot be written, or if a live replica has another fingerprint."""

    def leases(self) -> Leases: ...

    async def close(self) -> None: ...
