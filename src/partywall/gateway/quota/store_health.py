"""Track whether the store is fit to meter with. While it is not, no request is admitted."""

import asyncio
from collections.abc import Callable

from partywall.gateway.events import note, warn
from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.store.interface import Store, StoreError

_EVERY_SECONDS = 0.5


class StoreHealth:
    def __init__(self, store: Store, ledger: Ledger, clock: Callable[[], float], fingerprint: str, skew: float) -> None:
        self._store, self._ledger, self._clock, self._fingerprint, self._skew = store, ledger, clock, fingerprint, skew
        self.healthy = False
        self._must_restore = False

    async def check(self) -> None:
        before = self._clock()
        beat = await self._store.heartbeat(self._fingerprint)
        self._must_restore |= beat.data_lost
        in_step = beat.clock is None or before - self._skew <= beat.clock <= self._clock() + self._skew
        # Restore before the clock check, since the others need the balances even of a replica that may not serve.
        if self._must_restore:
            warn("store_lost_data", action="restoring the accounts that this replica knows")
            await self._ledger.restore()
            self._must_restore = False
        if not in_step:
            raise StoreError(f"this clock is more than {self._skew * 1000:g} ms from the store's; set it and restart")
        self.healthy = True

    def failed(self, error: StoreError) -> None:
        if self.healthy:
            warn("store_unavailable", cause=str(error))
        self.healthy = False

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            was_healthy = self.healthy
            try:
                await self.check()
            except StoreError as error:
                self.failed(error)
            if self.healthy and not was_healthy:
                note("store_recovered")
