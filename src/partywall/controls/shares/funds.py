"""Pay for decisions as they come, with the price of the next ones in hand.

Invariants:
- A decision is shown only while those that are not yet paid for are covered by what is in hand. So a running request
  reserves only what the engine can do to it, and not a slip of its own.
- A balance can refuse a request. So bits are taken in hand, and given back, at times that follow only the clock, the
  requests of the account's own tenant, and what has been paid for.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable

from partywall.controls.core.prices import millibits
from partywall.controls.shares.core.prices import DECISION_KINDS, QUIET_PERIOD_BITS, decision_bits
from partywall.gateway.backend.backend import Backend
from partywall.gateway.background import spawn
from partywall.gateway.control import Services
from partywall.gateway.events import warn
from partywall.gateway.ledger.account import Account, Exhausted, Receipt
from partywall.gateway.ledger.meter import Meter
from partywall.gateway.ledger.terms import stall_account
from partywall.gateway.refusal import Refusal
from partywall.gateway.store.interface import StoreError
from partywall.policy.plan import TenantPlan

_UNPAID_AT_ONCE = 2
# And one each for the pause that waiting for the store causes, and for the time at which a spent budget ends replies.
_PRICES_IN_HAND = _UNPAID_AT_ONCE + 2
_RETRY_SECONDS = 0.5
_CLAIM_SECONDS = 600.0
_POLL_SECONDS, _OPENING_SECONDS = 1.0, 5.0
RETIREMENT_SECONDS = 60.0


class Fund:
    """One account's bits in hand, in thousandths."""

    def __init__(self, account: Account) -> None:
        self.account, self._lock = account, asyncio.Lock()
        self._in_hand: list[Receipt] = []
        self.amount = 0

    @property
    def _is_current(self) -> bool:
        return not self._in_hand or self.account.is_current(self._in_hand[0])

    async def hold(self, bits: float) -> None:
        """Raises `Exhausted` if it cannot have that price in hand."""
        if self.amount >= (wanted := _PRICES_IN_HAND * millibits(bits)) and self._is_current:
            return
        async with self._lock:
            if not self._is_current:
                # What was taken in an earlier period cannot pay for this one's decisions.
                self._in_hand = [await self.account.take(self.amount)]
            if self.amount < wanted:
                self._in_hand.append(await self.account.take(wanted - self.amount))
                self.amount = wanted
            self.account.set_aside(self, self.amount)

    async def pay(self, bits: float) -> bool:
        """Returns False if the account could not, and what was in hand has gone to pay for it."""
        while True:
            try:
                await self.hold(0)
                await self.account.take(millibits(bits))
            except StoreError:
                await asyncio.sleep(_RETRY_SECONDS)
            except Exhausted:
                self.give_up()
                return False
            else:
                return True

    def close(self) -> None:
        for receipt in self._in_hand:
            self.account.refund(receipt, receipt.amount)
        self.give_up()

    def give_up(self) -> None:
        self._in_hand, self.amount = [], 0
        self.account.set_aside(self, 0)


class Funds:
    """Those of one backend: its own for what all its tenants see, and each tenant's for its slips."""

    def __init__(
        self, backend: Backend, services: Services, on_payment: Callable[[str | None], Awaitable[None]]
    ) -> None:
        """`on_payment` is given the tenant that paid, or None if it was for all."""
        self._backend, self._services, self._on_payment = backend, services, on_payment
        self.common = Fund(services.ledger.account(stall_account(backend.plan)))
        self._own: dict[str, Fund] = {}
        self._period: Receipt | None = None
        self._opening_tried = asyncio.Event()
        self._unpaid = 0
        self.running: Counter[str] = Counter()
        """Each tenant's replies that have not ended."""
        self.decisions = dict.fromkeys(DECISION_KINDS, 0)

    @property
    def are_covered(self) -> bool:
        return self._unpaid < _UNPAID_AT_ONCE

    @property
    def _is_open(self) -> bool:
        """Whether this period is paid for, with bits in hand."""
        return bool(self._period and self.common.account.is_current(self._period))

    @property
    def price(self) -> float:
        table = self._backend.plan.table
        assert table
        return decision_bits(table.shortest_step, table.period, self._backend.ranks)

    def refusal(self, tenant: TenantPlan) -> Refusal | None:
        if (account := self.common.account).used <= 1000 * self._backend.plan.stall_bound(tenant):
            return None
        wait = {"retry-after": str(max(1, round(account.seconds_left)))}
        return Refusal(503, "stall_budget_spent", "the engine has stalled too often in this period", headers=wait)

    def is_spent(self, tenant: TenantPlan) -> bool:
        """Whether its running replies must end."""
        own = self._own.get(tenant.name)
        return bool((own and not own.amount) or self.refusal(tenant))

    async def keep(self) -> None:
        """Pay for each period as it begins. Were that left to the first request, the balance would show its time."""
        common = self.common.account
        while True:
            with contextlib.suppress(StoreError):
                period = await common.take_once(self._backend.plan.engine_id, millibits(QUIET_PERIOD_BITS))
                await self.common.hold(self.price)
                self._period = period
            self._opening_tried.set()
            self._opening_tried.clear()
            await asyncio.sleep(min(_POLL_SECONDS, common.seconds_left) or _RETRY_SECONDS)

    def retire(self) -> None:
        """Replies outlive a backend that has left. With nothing in hand, any tenant's slip would end them all."""
        self._close_those_of_idle_tenants()
        name, lasting = f"funds:{id(self)}", self._services.lasting
        lasting[name] = self, (waiting := spawn(self._outlast_replies()))
        # Also when the gateway's own end cancels it.
        waiting.add_done_callback(lambda _: lasting.pop(name)[0]._close())

    async def prepare(self, tenant: TenantPlan, meter: Meter, slip_bits: float, time: float) -> None:
        """Before a request starts, at that time of day."""
        if not self._is_open:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_OPENING_SECONDS):
                    await self._opening_tried.wait()
            if not self._is_open:
                raise StoreError("the period of a backend with shares could not be paid for")
        if account := meter.accounts.get("leakage"):
            try:
                await (self._own.get(tenant.name) or self._own.setdefault(tenant.name, Fund(account))).hold(slip_bits)
            except Exhausted:
                raise meter.refusal("leakage", millibits(slip_bits), time) from None

    def decide(self, kind: str, claim: str | None = None, **fields: object) -> None:
        """Every gateway learns of a decision with a `claim`, and the first to raise that flag pays."""
        self.decisions[kind] += 1
        warn(f"engine_{kind}", backend=self._backend.name, bits=round(self.price, 1), **fields)
        self._unpaid += 1
        spawn(self._pay_for_all(claim))

    def charge(self, tenant: str, bits: float) -> None:
        if bits > 0 and (fund := self._own.get(tenant)):
            self._unpaid += 1
            spawn(self._pay(fund, bits, tenant))

    async def _outlast_replies(self) -> None:
        """The last may be a sensitive tenant's. So the wait is fixed, and a later end is priced as a decision."""
        await asyncio.sleep(RETIREMENT_SECONDS)
        if self.running.total():
            self._unpaid += 1
            await self._pay_for_all(None)
        while self.running.total():
            await asyncio.sleep(_POLL_SECONDS)

    def _close_those_of_idle_tenants(self) -> None:
        for name, fund in self._own.items():
            if not self.running[name]:
                fund.close()

    def _close(self) -> None:
        self._close_those_of_idle_tenants()
        if not self.running.total():
            self.common.close()

    async def _pay_for_all(self, claim: str | None) -> None:
        bits = self.price
        with contextlib.suppress(StoreError):
            if claim and not await self._services.leases.raise_flag(claim, _CLAIM_SECONDS):
                await self.common.account.refresh()
                bits = 0
        await self._pay(self.common, bits, None)

    async def _pay(self, fund: Fund, bits: float, tenant: str | None) -> None:
        await fund.pay(bits)
        await self._on_payment(tenant)
        self._unpaid -= 1
