"""The part of a store that accounts use, a millisecond away."""

import asyncio

from partywall.gateway.store.interface import Balance, StoreError


class Books:
    def __init__(self):
        self.balances, self.draws, self.down = {}, 0, False

    async def draw(self, draw):
        await asyncio.sleep(0.001)
        self.draws += 1
        if self.down:
            raise StoreError("down")
        used, ends_at = self.balances.get(draw.account, Balance())
        if draw.now >= ends_at:
            used, ends_at = 0, draw.now + draw.period
        granted = max(0, min(draw.wanted, draw.limit - used))
        self.balances[draw.account] = balance = Balance(used + granted, ends_at)
        return granted, balance

    async def give_back(self, account, amount, ends_at):
        self.balances[account] = Balance(self.balances[account].used - amount, ends_at)

    async def restore(self, known):
        self.balances |= known
