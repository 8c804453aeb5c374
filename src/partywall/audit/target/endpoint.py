"""The server under audit, and the calls that the audit makes outside its trials."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from partywall.audit.settings import Settings
from partywall.audit.target.caller import Caller, TimedCall, Transcript
from partywall.audit.target.scrubbing import scrubbed
from partywall.audit.target.style import Style, styles
from partywall.audit.target.throttle import Throttle
from partywall.errors import UserError
from partywall.net.clock import now, sleep_until
from partywall.wire.routes import DIALECTS
from partywall.wire.words import random_text

T = TypeVar("T")
LONGEST_WAIT = 120.0
_MOST_ERRORS = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0


class Unserved(Exception):
    def __init__(self, role: str, call: TimedCall, outcome: Transcript) -> None:
        self.role, self.call, self.outcome = role, call, outcome


def require_served(role: str, calls: list[TimedCall], outcomes: list[Transcript]) -> None:
    for call, outcome in zip(calls, outcomes, strict=True):
        if not outcome.served:
            raise Unserved(role, call, outcome)


class RejectedError(UserError):
    """The server knows the key, but will not serve this request."""


class RateLimitedError(RejectedError):
    pass


class UnavailableError(RejectedError):
    """The server stayed away for longer than the audit waits."""


@dataclass
class Target:
    callers: dict[str, Caller]
    """Callers are keyed by role: victim, prober, and optionally peer."""
    settings: Settings
    rng: random.Random
    model: str = ""
    engine: str = "unknown"
    engine_version: str | None = None
    context_tokens: int | None = None
    models: list[str] = field(default_factory=list)
    served: set[str] = field(default_factory=set)
    """The keys of these roles are known to work."""
    long_words: int = 0
    most_tokens: int = 0
    """`long_words` is the longest prompt worth sending; `most_tokens` is the longest reply the prober may ask for."""
    styles: dict[str, Style] = field(default_factory=dict)
    throttle: Throttle = field(default_factory=Throttle)

    @property
    def route(self) -> str:
        """Returns the first of the chosen routes that generates text, or else chat."""
        routes = (route.partition(":")[0] for route in self.settings.routes)
        return next((route for route in routes if DIALECTS[route].limit_field), "chat")

    def text(self, words: int) -> str:
        return random_text(self.rng, words)

    def call(self, route: str, prompt: str, max_tokens: int = 1, offset: float = 0.0, **fields: Any) -> TimedCall:
        dialect, style = DIALECTS[route], self.styles[route]
        body = {"model": self.model, **dialect.simple_request(prompt, max_tokens)}
        if dialect.limit_field and style.limit_field:
            body[style.limit_field] = max(body.pop(dialect.limit_field), style.fewest_tokens)
            body["stream"] = self.settings.stream
            if style.ignore_eos:
                body["ignore_eos"] = True
            body |= fields
            if body["stream"] and style.stream_usage:
                body["stream_options"] = {"include_usage": True}
        return TimedCall(route, body, offset)

    def sampling(self, route: str, temperature: float) -> dict[str, Any]:
        """Anthropic's route accepts a temperature of at most 1."""
        return {"temperature": min(temperature, 1) if route == "messages" else temperature}

    def repeated(self, call: TimedCall, copies: int) -> list[TimedCall]:
        """Copy the call so that the copies leave at once, or as close together as a rate limit allows."""
        return [TimedCall(call.route, call.body, call.offset + i * self.throttle.interval) for i in range(copies)]

    async def send(self, role: str, calls: list[TimedCall]) -> list[Transcript]:
        """Make the calls, each at its offset from one start. Raises `Unserved` unless all were served."""
        await self.throttle.wait()
        start = now()
        outcomes = await asyncio.gather(*(self.callers[role].call(call, start) for call in calls))
        self.throttle.note(outcomes, len(calls))
        require_served(role, calls, outcomes)
        self.served.add(role)
        return outcomes

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat an attempt through rate limits and outages. Any other failure is an error that names its cause."""
        give_up_at, pause, errors = now() + LONGEST_WAIT, _FIRST_PAUSE, 0
        interval = self.throttle.interval
        while True:
            try:
                return await attempt()
            except Unserved as failure:
                outcome = failure.outcome
                # An outage is given time. A rate limit or a server's own error is given a few more tries.
                errors += outcome.status == 429 or not outcome.transient
                is_our_fault = (300 <= outcome.status < 500 or outcome.status == 501) and not outcome.transient
                if outcome.status == 429:
                    admitted = await self.admits_again(failure.role, failure.call.route)
                    give_up_at = now() + LONGEST_WAIT if admitted else now()
                again_at = max(self.throttle.free_at, now() + pause)
                if is_our_fault or errors >= _MOST_ERRORS or again_at > give_up_at:
                    # Slowing down did not help, so it must not hold up the other experiments.
                    self.throttle.interval = interval
                    raise self._explain(failure) from None
            await sleep_until(again_at)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def admits_again(self, role: str, route: str) -> bool:
        """Wait out a spent allowance, such as a minute's, which need not come with `Retry-After`."""
        give_up_at, again_at = now() + LONGEST_WAIT, self.throttle.free_at
        while again_at <= give_up_at:
            await sleep_until(again_at)
            outcome = await self.callers[role].call(self.call(route, self.text(4)))
            if outcome.status != 429:
                self.throttle.note([outcome], 1)
                return True
            again_at = now() + max(outcome.retry_after, _LONGEST_PAUSE)
        return False

    async def must_serve(self, role: str, call: TimedCall) -> Transcript:
        return (await self.patiently(lambda: self.send(role, [call])))[0]

    async def try_route(self, route: str) -> None:
        """Learn how the route wants its requests written, and that it serves every key."""
        if route in self.styles:
            return
        try:
            await self._find_style(route)
            await self.serves_every_key(route)
        except RejectedError:
            del self.styles[route]
            raise

    async def serves_every_key(self, route: str) -> None:
        for role in self.callers:
            await self.must_serve(role, self.call(route, self.text(4)))

    async def _find_style(self, route: str) -> None:
        errors = []
        for style in styles(DIALECTS[route]):
            self.styles[route] = style
            try:
                await self.must_serve("victim", self.call(route, self.text(4)))
            except (RateLimitedError, UnavailableError):
                raise
            except RejectedError as error:
                if not style.ignore_eos:
                    errors.append(error)
            else:
                return
        raise errors[0]  # The first error answers the most ordinary request.

    def scrub(self, text: str, call: TimedCall | None = None) -> str:
        private: list[Any] = [value for name, value in call.body.items() if name != "model"] if call else []
        for caller in self.callers.values():
            identity = caller.identity
            private += [identity.key, identity.headers, identity.body, identity.query]
        return scrubbed(text, private)

    def check_key(self, role: str, status: int) -> None:
        if status in (401, 403):
            problem = "was refused" if self.callers[role].identity.key else "is not set, and the server needs one"
            raise UserError(f"the {role}'s key {problem} (HTTP {status}); check PARTYWALL_{role.upper()}_KEY")

    def _explain(self, failure: Unserved) -> RejectedError:
        role, call, outcome = failure.role, failure.call, failure.outcome
        if role not in self.served:
            self.check_key(role, outcome.status)
        identity = self.callers[role].identity
        where = identity.url + identity.path_of(DIALECTS[call.route].path)
        problem = self.scrub(outcome.problem or "", call)
        kind = RateLimitedError if outcome.status == 429 else UnavailableError if outcome.transient else RejectedError
        return kind(f"{where} did not serve the {role}'s request for model {self.model!r}: {problem}")
