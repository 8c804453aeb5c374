"""Check llama.cpp's slots. It always counts reused tokens, so the clock plays no part."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from partywall.controls.partition.core.evidence import RISK
from partywall.controls.partition.core.salts import single_use_salt
from partywall.gateway.engine.canary import BYTES_PER_WORD, Sender, new_canary
from partywall.gateway.engine.health import Finding
from partywall.gateway.refusal import Refusal
from partywall.gateway.store.reservation import HeldLease

# llama.cpp reuses single tokens, so a short canary is as good as a long one, and disturbs less.
_WORDS = 48
# Behind a balancer a repeat finds its prompt half the time at best, until every replica has it.
_REPEATS_FOR_ONE_ENGINE = math.ceil(-math.log2(RISK))
_MOST_PLAYS = 20


class _Send(NamedTuple):
    partition: int
    text: int
    slot: int
    expect: Literal["hit", "miss"] | None = None
    force_reuse: bool = False


def _steps(slots: int, one_slot: bool = False) -> list[_Send]:
    own, other = slots - 1, slots - 2
    plant, repeat, hand_over = _Send(0, 0, own), _Send(0, 0, own, "hit"), _Send(1, 0, own, "miss")
    if slots == 1 or one_slot:
        return [plant, repeat, hand_over]
    return [
        plant,
        _Send(1, 0, other, "miss", force_reuse=True),
        # With unified KV, the other's request has just cleared this slot.
        repeat,
        hand_over,
        # Displace a prompt into the host cache, if there is one, and look for it from another slot.
        _Send(0, 1, own),
        _Send(0, 2, own),
        _Send(1, 1, other, "miss", force_reuse=True),
    ]


class SlotCheck:
    def __init__(self, sender: Sender, opening: bool) -> None:
        self._sender, self._engine, self._opening = sender, sender.engine, opening
        self._saw_a_hit = False
        self.words = min(_WORDS, sender.most_words)

    async def run(self) -> Finding:
        # Processes that check at once would take the slots in turn, and each would overwrite the others' canaries.
        async with self._sender.alone():
            return await self._check()

    def _may_reserve(self, steps: list[_Send]) -> bool:
        engine, own = self._engine, steps[0].slot
        # Under windows, a reservation would keep tenants out of their own turns.
        if engine.plan.turns or not self._opening:
            return False
        # The slot is idle while a canary waits for another. Nobody may thereby wait on a slot that they cannot use.
        allotments = engine.plan.allot_slots(engine.total_slots).values()
        return all(step.slot in allotment for allotment in allotments if own in allotment for step in steps)

    @contextlib.asynccontextmanager
    async def _reserved(self, steps: list[_Send]) -> AsyncIterator[HeldLease | None]:
        """Keep tenants from overwriting the canary that the first step plants."""
        if not self._may_reserve(steps):
            yield None
            return
        lease = await self._sender.lease(self._engine.pool, steps[0].slot, verified=True)
        with contextlib.closing(HeldLease(self._engine.leases, lease)) as reservation:
            yield reservation

    async def _check(self) -> Finding:
        slots = self._engine.total_slots
        needs_a_hit = self._opening and self._sender.expects_reuse
        # A miss from another slot proves nothing unless the canary was still there.
        for _ in range(_MOST_PLAYS if needs_a_hit else 1):
            if (finding := await self._play(_steps(slots), 0)) is not Finding.PASSED:
                return finding
            if self._saw_a_hit:
                break
        is_unclear = needs_a_hit and not self._saw_a_hit
        if needs_a_hit:
            repeats = [_Send(0, 0, slots - 1), *[_Send(0, 0, slots - 1, "hit")] * _REPEATS_FOR_ONE_ENGINE]
            if (finding := await self._play(repeats, 0)) is not Finding.PASSED:
                return finding
        finding = await self._try_larger(slots)
        return Finding.UNCLEAR if is_unclear and finding is Finding.PASSED else finding

    async def _try_larger(self, slots: int) -> Finding:
        """A proxy may lose the slot only on large bodies."""
        padding = self._sender.most_padding
        while padding > self.words * BYTES_PER_WORD:
            try:
                finding = await self._play(_steps(slots, one_slot=True), padding)
                return Finding.LEAKS_WHEN_LARGE if finding is Finding.LEAKS else finding
            except Refusal as refusal:
                if refusal.status >= 500:
                    raise
            padding //= 2
        return Finding.PASSED

    async def _play(self, steps: list[_Send], padding: int) -> Finding:
        canaries = {step.text: new_canary(self.words, padding) for step in steps}
        salts = {step.partition: single_use_salt() for step in steps}
        finding = Finding.PASSED
        own = steps[0].slot
        async with self._reserved(steps) as reservation:
            for step in steps:
                reading = await self._sender.send(
                    canaries[step.text],
                    salts[step.partition],
                    step.slot,
                    step.force_reuse,
                    reservation=reservation if step.slot == own else None,
                )
                if step.expect == "hit" and self._sender.expects_reuse:
                    self._saw_a_hit |= reading.counted
                    # A slot that is no longer warm was taken by a tenant between two steps.
                    if reading.slot_was_warm and not reading.counted:
                        finding = Finding.NO_REUSE
                elif step.expect and reading.counted:
                    return Finding.LEAKS
        return finding
