"""Send one canary, and read whether it hit the cache."""

import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from partywall.controls.core.demand import Costs, Demand
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.ticket import SEED_BITS, Answer, Ticket, own_ticket
from partywall.gateway.refusal import store_unavailable
from partywall.gateway.store.interface import StoreError
from partywall.gateway.store.leases import Lease
from partywall.gateway.store.reservation import HeldLease
from partywall.wire.dialect import Dialect, Usage
from partywall.wire.shape import Json, encode
from partywall.wire.words import random_text

BYTES_PER_WORD = 5
FEWEST_WORDS = 24
_ENVELOPE_BYTES = 100
_SHARE_OF_CONTEXT = 0.8
_LARGEST_BODY = 1 << 20
_LATER_TURNS = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
FetchOwn = Callable[[Ticket], Awaitable[Answer]]
rng = random.SystemRandom()


class Canary(NamedTuple):
    text: str
    words: int
    padding: int = 0
    """The body is padded to about this many bytes with white space, which costs the engine nothing."""
    role: str = "user"


class Reading(NamedTuple):
    seconds: float
    counted: bool
    """This is true if the engine's own token counts show a cache hit."""
    slot_was_warm: bool
    usage: Usage | None


def new_canary(words: int, padding: int = 0, role: str = "user") -> Canary:
    # A common opening lets an engine that looks for similar prompts find these.
    return Canary(f"Canary: {random_text(rng, words)}", words, padding, role)


class Sender:
    def __init__(self, engine: Engine, dialect: Dialect, model: str, fetch: FetchOwn = fetch) -> None:
        self.engine, self.dialect, self.model, self._fetch = engine, dialect, model, fetch
        plan = engine.plan
        self._host = plan.batch_mates[min(plan.batch_mates)][0]
        self._slots = engine.slots_for(self._host)
        # All these canaries go to one rank, like the requests of two tenants that share a rank.
        self._rank = rng.randrange(engine.ranks) if engine.ranks > 1 else None
        # They also share one seed, or a cache of whole requests would never be hit.
        self._seed = rng.getrandbits(SEED_BITS)
        self.was_answered = False
        self.expects_reuse = plan.expects_reuse
        self.most_padding = min(plan.largest_request, _LARGEST_BODY) * (not engine.config.secret_prefix)
        context = engine.context_tokens.get(model) or plan.largest_request
        self.most_words = max(
            FEWEST_WORDS, min(plan.largest_request // BYTES_PER_WORD, int(context * _SHARE_OF_CONTEXT))
        )
        while self.most_words > 1 and self._seconds_for(self.most_words) > plan.usable_seconds(self._host):
            self.most_words = self.most_words * 9 // 10

    def _seconds_for(self, words: int) -> float:
        envelope = _ENVELOPE_BYTES * (1 + self.engine.config.secret_prefix) + len(self.model)
        costs = Costs(self._host.rules.timing, envelope + BYTES_PER_WORD * words)
        return costs.first_token() + costs.timing.per_token * (self.dialect.fewest_tokens - 1)

    @property
    def longest_words(self) -> int:
        """Returns the word count of the longest canary, which tests how the engine treats long prompts."""
        return min(self.most_words, int(self.engine.check_size.canary_kb * 1024) // BYTES_PER_WORD)

    @property
    def other_roles(self) -> tuple[str, ...]:
        """Returns the roles to test besides `user`. An engine may share a system message, and salt the rest."""
        has_turns = self.dialect.name in ("chat", "messages", "responses") and not self.engine.config.secret_prefix
        return ("system", "assistant") if has_turns else ()

    async def lease(self, pool: str, index: int, verified: bool) -> Lease:
        try:
            return await self.engine.leases.take(pool, range(index, index + 1), verified=verified)
        except StoreError:
            raise store_unavailable() from None

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Hold a lease that keeps other gateway processes from checking this engine at the same time."""
        lease = await self.lease(f"check:{self.engine.plan.engine_id}", 0, verified=False)
        try:
            yield
        finally:
            self.engine.leases.leave(lease)

    def request(self, text: str, role: str = "user") -> Json:
        request = {"model": self.model, **self.dialect.simple_request(text, self.dialect.fewest_tokens)}
        if role != "user":
            turns = [*_LATER_TURNS[-1:] * (role == "assistant"), {"role": role, "content": text}, _LATER_TURNS[-1]]
            if role == "system" and self.dialect.name == "messages":
                request["system"] = turns.pop(0)["content"]
            request[self.dialect.prompt_field] = turns
        if self.engine.config.secret_prefix and "messages" in request:
            # Some templates move the system text, and with it the prefix, into the last turn.
            request["messages"] += _LATER_TURNS
        return request

    async def send(
        self,
        canary: Canary,
        salt: str,
        slot: int | None = None,
        force_reuse: bool = False,
        request: Json | None = None,
        reservation: HeldLease | None = None,
    ) -> Reading:
        request = request or self.request(canary.text, canary.role)
        size = len(encode(request))
        ticket = own_ticket(
            self.engine,
            self.dialect,
            request,
            # Where tenants' scope is `none`, check that instead: no request may reuse anything.
            salt if self.expects_reuse else None,
            demand=Demand(Costs(self._host.rules.timing, size), self.dialect.fewest_tokens, self._host.turn),
            slots=self._slots if slot is None else range(slot, slot + 1),
            bulk=b" " * max(0, canary.padding - size - 2 * _ENVELOPE_BYTES) + b"}" if canary.padding else b"",
            rank=self._rank,
            seed=self._seed,
            force_reuse=force_reuse and self.expects_reuse,
            reservation=reservation,
        )
        answer = await self._fetch(ticket)
        usage, self.was_answered = answer.usage, True
        # A hit is judged by the tokens left to compute, since a chat template may be cached whoever sent it.
        counted = bool(usage and usage.cached and usage.prompt - usage.cached < canary.words * 2 / 3)
        return Reading(answer.first_seconds, counted, answer.slot_was_warm, usage)
