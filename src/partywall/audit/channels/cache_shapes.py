"""Screens for a cache that is shared for one shape of request, and kept apart for the plain one."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from partywall.audit.channels.cache import Cache
from partywall.audit.record.trials import OWN_REUSE
from partywall.audit.target.caller import TimedCall
from partywall.audit.target.canary import looks_cached
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, UnavailableError
from partywall.audit.target.replicas import SHORT_WORDS, Survey
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Kind, Plan, generating_route
from partywall.wire.shape import Json

_REPEATS, _AGE_SECONDS = 4, 5.0
_LEAST_LONG, _MOST_LONG, _LONG_SECONDS = 1200, 9600, 0.15
_OPENING_WORDS, _WORDS_FOR_A_CHANGE = 24, 40
_SIZED_LEVELS, _LEAST_LEVEL_WORDS = 16, 32
_ANY_TIER = "A cache or a tier of one is shared for this shape of request. Give it the tenant's salt, or turn it off."


class CacheScreen(Cache):
    kind: ClassVar[Kind] = "screen"
    controls = {"victim_first": VICTIM_FIRST}
    remedies = {"": _ANY_TIER}

    async def control_round(self) -> Checks:
        return {}


class _Scattered(CacheScreen):
    """The rest of each request is new, so a balancer can send it elsewhere than it does a plain repeat."""

    async def prepare(self) -> None:
        await super().prepare()
        await self.resize()
        plain, is_full = self.copies, self.name in self.target.settings.channels
        found = None
        if is_full or self.target.settings.max_replicas > 1:
            found = await self.survey.fewest_copies(self._own_key_hits)
        self.copies = max(plain, found or 1)
        self.controls = Cache.controls if is_full else self.controls
        self.forget_victim()
        await self.time_victim(lambda: self.plants(self.target.text(self.prompt_tokens)))

    async def resize(self) -> None:
        pass

    def plants(self, text: str) -> list[TimedCall]:
        return [self.request(self.route, text, n * self.target.throttle.interval) for n in range(self.copies)]

    async def control_round(self) -> Checks:
        return await Cache.control_round(self) if OWN_REUSE in self.controls else {}

    async def _own_key_hits(self, copies: int) -> bool:
        self.copies, text, send = copies, self.target.text(self.prompt_tokens), partial(self.target.send, "victim")
        await send(self.plants(text))
        repeat, fresh = [(await send(self.probes(each, 0)))[0] for each in (text, self.target.text(self.prompt_tokens))]
        return looks_cached(repeat, fresh, self.prompt_tokens)


class _InRole(_Scattered):
    """Only the part in that role can be reused."""

    def __init__(self, survey: Survey, variant: str, shape: str, fields: Callable[[str, Json], Json]) -> None:
        super().__init__(survey, "chat", variant)
        self.shape, self._fields = shape, fields

    async def resize(self) -> None:
        """Longer than the usual minimum of a provider's cache, if the server takes that."""
        target = self.target
        if self.prompt_tokens < _LEAST_LONG < 0.75 * (target.context_tokens or _MOST_LONG):
            outcome = await target.callers["victim"].call(self.request(self.route, target.text(_LEAST_LONG * 9 // 8)))
            self.prompt_tokens = _LEAST_LONG if outcome.served else self.prompt_tokens
        self.shape += f" of about {self.prompt_tokens:,} tokens"

    def request(self, route: str, text: str, offset: float = 0.0) -> TimedCall:
        last_turn = {"role": "user", "content": self.target.text(SHORT_WORDS)}
        return self.target.call(route, "", offset=offset, **self._fields(text, last_turn))


def _as_system(text: str, last_turn: Json) -> Json:
    return {"messages": [{"role": "system", "content": text}, last_turn]}


def _as_tool(text: str, last_turn: Json) -> Json:
    function = {"name": "look_up", "description": text, "parameters": {"type": "object", "properties": {}}}
    return {"messages": [last_turn], "tools": [{"type": "function", "function": function}], "tool_choice": "none"}


def _as_earlier_turn(text: str, last_turn: Json) -> Json:
    return {"messages": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": text}, last_turn]}


class _Middle(_Scattered):
    shape = "a passage that follows a different opening"

    def request(self, route: str, text: str, offset: float = 0.0) -> TimedCall:
        opening = self.target.text(_OPENING_WORDS + self.target.rng.randrange(_OPENING_WORDS))
        return super().request(route, f"{opening}\n\n{text}\n\n{self.target.text(SHORT_WORDS)}", offset)


class _Paraphrase(_Scattered):
    shape = "a prompt in nearly the same words"
    remedies = {"": "A cache that matches similar prompts is shared. Key it by tenant, or turn it off."}

    def probes(self, canary: str, offset: float) -> list[TimedCall]:
        words = canary.split()
        # The first is changed too, so that no prefix is the same.
        words[::_WORDS_FOR_A_CHANGE] = (self.target.text(1) for _ in words[::_WORDS_FOR_A_CHANGE])
        return super().probes(" ".join(words), offset)


class _Repeated(CacheScreen):
    shape = f"a prompt that was sent {_REPEATS} times"

    async def prepare(self) -> None:
        self._gap = 0.0
        await super().prepare()
        self._gap = self.after_victim()
        self.forget_victim()
        await self.time_victim(lambda: self.plants(self.target.text(self.prompt_tokens)))

    def plants(self, text: str) -> list[TimedCall]:
        once, times = super().plants(text), range(_REPEATS if self._gap else 1)
        return [TimedCall(call.route, call.body, call.offset + time * self._gap) for time in times for call in once]


class _Aged(CacheScreen):
    shape = f"a prompt that was sent {_AGE_SECONDS:g} s or more earlier"
    age = _AGE_SECONDS

    def after_victim(self) -> float:
        return 0.0


class _Long(CacheScreen):
    async def prepare(self) -> None:
        """As long as the server takes quickly, and at least longer than the usual minimum of a provider's cache."""
        await super().prepare()
        target, tokens, fitting = self.target, max(_LEAST_LONG, 2 * self.prompt_tokens), 0
        while tokens <= min(max(_MOST_LONG, 2 * self.prompt_tokens), 0.85 * (target.context_tokens or 2 * _MOST_LONG)):
            try:
                long, short = [await target.must_serve("victim", self._fresh(size)) for size in (tokens, SHORT_WORDS)]
            except (RateLimitedError, UnavailableError):
                raise
            except RejectedError:
                break
            fitting, tokens = tokens * 15 // 16, 2 * tokens
            if long.seconds - short.seconds > _LONG_SECONDS:
                break
        if not fitting:
            raise RejectedError("the server takes no much longer prompt")
        self.prompt_tokens, self.shape = fitting, f"a prompt of about {fitting:,} tokens"
        self.forget_victim()
        await self.time_victim(partial(self.plants, target.text(fitting)))

    def _fresh(self, tokens: int) -> TimedCall:
        return self.request(self.route, self.target.text(tokens))


class LowerTier(CacheScreen):
    """It floods the cache, so it belongs to `eviction`."""

    channel = "eviction"
    shape = "a prompt that the first tier of the cache has dropped"

    def plants(self, text: str) -> list[TimedCall]:
        count = self.target.settings.flood_tokens // self.prompt_tokens
        flood = (self.request(self.route, self.target.text(self.prompt_tokens), self._flood_at) for _ in range(count))
        return [*super().plants(text), *flood]

    async def prepare(self) -> None:
        tokens = (await self.survey.hitting_size("victim", self.route, self.route))[0]
        first = await self.target.must_serve("victim", self.request(self.route, self.target.text(tokens)))
        self._flood_at = 2 * first.seconds
        await super().prepare()


class _Lengths(CacheScreen):
    kind = "sizing"
    question = f"which of {_SIZED_LEVELS} lengths of a prompt another tenant sent lately"

    async def prepare(self) -> None:
        await super().prepare()
        wanted = _SIZED_LEVELS * max(_LEAST_LEVEL_WORDS, self.prompt_tokens // 4)
        most = max(self.prompt_tokens, int(0.6 * (self.target.context_tokens or 2 * self.prompt_tokens)))
        self.prompt_tokens = min(wanted, most)
        self.forget_victim()
        await self.time_victim(lambda: self.plants(self.target.text(self.prompt_tokens)))

    def plan(self) -> Plan:
        canary, decoy = (self.target.text(self.prompt_tokens).split() for _ in range(2))
        cuts = (len(canary) * (level + 1) // _SIZED_LEVELS for level in range(_SIZED_LEVELS))
        arms = tuple(self.plants(" ".join(canary[:cut] + decoy[cut:])) for cut in cuts)
        return Plan(arms, self.probes(" ".join(canary), self.after_victim()))


def cache_shapes(survey: Survey) -> list[Experiment]:
    route = generating_route(survey.target)
    kinds = {"middle": _Middle, "paraphrase": _Paraphrase, "repeated": _Repeated, "aged": _Aged, "long": _Long}
    return [
        _InRole(survey, "system", "a system message", _as_system),
        _InRole(survey, "tools", "a tool's definition", _as_tool),
        _InRole(survey, "earlier-turn", "an earlier turn of a conversation", _as_earlier_turn),
        *(kind(survey, route, name) for name, kind in kinds.items()),
        _Lengths(survey, route, "levels"),
    ]
