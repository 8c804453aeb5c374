"""Judge a partition by the clock, for an engine that reports no cache hits."""

from partywall.controls.partition.core.evidence import Bet
from partywall.controls.partition.core.salts import single_use_salt
from partywall.gateway.engine.canary import Canary, Sender, new_canary, rng
from partywall.gateway.engine.health import Finding

QUICKER = 0.85
# An honest engine is taken for leaky in under one check in 16,000, and only if it is noisy enough to be suspected.
_LEAK_EVIDENCE = 14
_GIVE_UP_EVIDENCE = -14
_MOST_ROUNDS = 100


class TimingCheck:
    """The caller must already have planted `canary` under `salt`."""

    def __init__(self, sender: Sender, canary: Canary, salt: str) -> None:
        self._sender, self._canary, self._salt = sender, canary, salt
        self._isolates, self._leaks = Bet(), Bet()

    async def judge(self, evidence_needed: float) -> Finding:
        for _ in range(_MOST_ROUNDS):
            won = await self._own_is_quicker()
            self._isolates.settle(won)
            if not won:
                await self._bet_on_a_leak()
            if self._leaks.evidence >= _LEAK_EVIDENCE:
                return Finding.LEAKS
            if self._isolates.evidence >= evidence_needed:
                return Finding.PASSED
            if max(self._isolates.evidence, self._leaks.evidence) <= _GIVE_UP_EVIDENCE:
                return Finding.NO_REUSE
        return Finding.UNCLEAR

    async def look_for_a_leak(self) -> Finding:
        for _ in range(_MOST_ROUNDS):
            await self._bet_on_a_leak()
            if self._leaks.evidence >= _LEAK_EVIDENCE:
                return Finding.LEAKS
            if self._leaks.evidence <= _GIVE_UP_EVIDENCE:
                return Finding.PASSED
        return Finding.UNCLEAR

    async def _own_is_quicker(self) -> bool:
        return await self._is_quicker((self._canary, self._salt), (self._canary, single_use_salt()), replant=True)

    async def _bet_on_a_leak(self) -> None:
        unseen = new_canary(self._canary.words, self._canary.padding, self._canary.role)
        planted = self._canary, single_use_salt()
        self._leaks.settle(await self._is_quicker(planted, (unseen, single_use_salt()), replant=False))

    async def _is_quicker(self, one: tuple[Canary, str], other: tuple[Canary, str], replant: bool) -> bool:
        seconds = {}
        for request in rng.sample((one, other), 2):
            reading = await self._sender.send(*request)
            # A count is surer than any bet.
            if reading.counted and request[1] != self._salt:
                self._leaks.evidence = float("inf")
            seconds[request] = reading.seconds
            # An engine with one slot has just evicted the planted canary.
            if replant or request is other:
                await self._sender.send(self._canary, self._salt)
        return seconds[one] < QUICKER * seconds[other]
