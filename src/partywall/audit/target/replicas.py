"""How many copies of a request reach the replica that serves the next one?

One URL can hide several engines. The audit assumes nothing about the balancer. It plays both parts with
one key, which no isolation keeps apart, and doubles the copies until the second part reliably notices the
first: by a cache hit, or by being slowed down. Nothing done here counts as evidence of a leak.
"""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median
from typing import Literal

from partywall.audit.target.caller import TimedCall
from partywall.audit.target.canary import CLEAR_HIT_RATIO, fitting_size, looks_cached, sizes_to_try
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, Target, UnavailableError

SHORT_WORDS = 8
Hit = Literal["clear", "faint", "none"]
Meeting = Callable[[int], Awaitable[bool]]
"""A meeting plays one round with the given number of copies, and returns whether the second part noticed the first."""

_CLEAN_ROUNDS = 12
_ROUNDS_WITH_ONE_MISS = 20
# Random routing over two replicas misses twice in a row one time in four, and would then pass for round robin.
_ROUNDS_TO_RULE_OUT_CHANCE = 6
# Under random routing, four copies per replica still miss a given replica 2% of the time.
_MOST_COPIES_PER_REPLICA = 4
_SLOWED_RATIO = 1.05
_SOLO_SAMPLES = 5
# A GPU reads a few hundred tokens in the time of any step, so such a prompt is no load to it.
_NOTICED_SECONDS, _NOTICED_RATIO = 0.015, 0.15
_LEAST_WORKING_SECONDS = 0.005


class OwnLoad:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._unloaded: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SOLO_SAMPLES))

    async def slows(self, loaded: list[TimedCall], unloaded: list[TimedCall], probes: int) -> bool:
        """Returns whether the probes, the last `probes` calls of each list, are slower in `loaded` than usual."""

        async def slowest(calls: list[TimedCall]) -> float:
            return max(each.seconds for each in (await self._target.send("prober", calls))[-probes:])

        # The unloaded calls go first, since the load may use up the key's turn and so delay what follows it.
        (usual := self._unloaded[len(unloaded)]).append(await slowest(unloaded))
        return await slowest(loaded) > _SLOWED_RATIO * median(usual)


class Survey:
    """A survey finds how many copies reach a replica, or None if no number did. It keeps its answers for the audit."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._answers: dict[tuple[object, ...], int | None] = {}
        self._seconds: dict[tuple[str, int], float] = {}
        self._hits: dict[tuple[str, str, int], Hit] = {}
        self._fitting: dict[str, int] = {}
        self._loading: dict[str, int] = {}

    async def fitting_size(self, route: str) -> int:
        if route not in self._fitting:
            self._fitting[route] = await fitting_size(self.target, route)
        return self._fitting[route]

    async def hitting_size(self, role: str, route: str, repeat_route: str) -> tuple[int, int | None]:
        """Returns the smallest canary size whose repeat hits, and its copies, or else the usual size and None.

        A size that hits clearly is tried first. A faint hit is often missed, which would pass for more replicas.
        """
        first = await self.fitting_size(route)
        for tokens, wanted in ((size, hit) for hit in ("clear", "faint") for size in sizes_to_try(self.target, first)):
            try:
                is_wanted = not self.target.settings.sham and await self._best_hit(role, repeat_route, tokens) == wanted
                if is_wanted and (copies := await self.by_reuse(role, route, repeat_route, tokens)):
                    return tokens, copies
            except UnavailableError:
                raise
            except RejectedError:
                self._hits[role, repeat_route, tokens] = "none"
        return first, None

    async def by_reuse(self, role: str, route: str, repeat_route: str, tokens: int) -> int | None:
        key = role, route, repeat_route, tokens
        if key not in self._answers and not self.target.settings.sham:
            reused = await self._best_hit(role, repeat_route, tokens) != "none"
            self._answers[key] = await self.fewest_copies(partial(self.repeat_hits, *key)) if reused else None
        return self._answers.get(key)

    async def by_load(self, route: str, tokens: int) -> int | None:
        key, target = (route, tokens), self.target
        if key not in self._answers and not target.settings.sham:
            seconds = await self.working_seconds(route, tokens)
            meeting = partial(self._load_slows, OwnLoad(target), route, tokens, seconds)
            self._answers[key] = await self.fewest_copies(meeting)
        return self._answers.get(key)

    async def loading_size(self, route: str) -> int:
        """Returns the smallest prompt size that takes clearly longer than a short prompt, or else the usual size."""
        if route not in self._loading:
            self._loading[route] = await self._find_loading_size(route)
        return self._loading[route]

    async def _find_loading_size(self, route: str) -> int:
        first, short = await self.fitting_size(route), await self._quickest(route, SHORT_WORDS)
        for tokens in sizes_to_try(self.target, first):
            try:
                extra = await self._quickest(route, tokens) - short
                if is_noticed := extra >= max(_NOTICED_SECONDS, _NOTICED_RATIO * short):
                    await self.target.must_serve("victim", self._fresh(route, tokens * 9 // 8 if tokens > first else 1))
            except (RateLimitedError, UnavailableError):
                raise
            except RejectedError:
                break
            if is_noticed:
                return tokens
        return first

    async def working_seconds(self, route: str, tokens: int) -> float:
        """Estimate the engine's work on a long prompt. Its reply may be delayed, so a short prompt's time caps it."""
        long, short = [await self._quickest(route, words) for words in (tokens, SHORT_WORDS)]
        return min(max(long - short, _LEAST_WORKING_SECONDS), 2 * short)

    async def _quickest(self, route: str, words: int) -> float:
        if (key := (route, words)) not in self._seconds:
            replies = [await self.target.must_serve("prober", self._fresh(route, words)) for _ in range(3)]
            self._seconds[key] = min(reply.seconds for reply in replies)
        return self._seconds[key]

    async def by_either(self, route: str, tokens: int) -> int | None:
        """Take the larger count: prefix routing can mislead `by_reuse`, and a queue for each key `by_load`."""
        answers = await self.by_reuse("prober", route, route, tokens), await self.by_load(route, tokens)
        return max(filter(None, answers), default=None)

    async def repeat_hits(self, role: str, route: str, repeat_route: str, tokens: int, copies: int) -> bool:
        target, canary = self.target, self.target.text(tokens)
        await target.send(role, target.repeated(target.call(route, canary), copies))
        (repeat,) = await target.send(role, [target.call(repeat_route, canary)])
        (fresh,) = await target.send(role, [self._fresh(repeat_route, tokens)])
        return looks_cached(repeat, fresh, tokens)

    async def fewest_copies(self, meeting: Meeting) -> int | None:
        replicas, copies, by_chance = self.target.settings.max_replicas, 1, False
        while True:
            try:
                met, reliably = await self._rounds(meeting, copies)
                if reliably and copies > 1 and not by_chance:
                    by_chance = await self._ever_meets(meeting, copies // 2)
            except UnavailableError:
                raise
            except RejectedError:
                return None  # The server takes no more at once.
            if reliably:
                # If fewer copies sometimes met, routing is random, and this many may have succeeded by luck.
                return 2 * copies if by_chance and await self._is_served(meeting, 2 * copies) else copies
            by_chance = by_chance or met
            if copies >= replicas * (_MOST_COPIES_PER_REPLICA if by_chance and replicas > 1 else 1):
                return None
            copies *= 2

    async def _rounds(self, meeting: Meeting, copies: int) -> tuple[bool, bool]:
        """Returns whether the two parts ever met, and whether they nearly always did."""
        hits = misses = 0
        while misses < 2 and hits + misses < (_ROUNDS_WITH_ONE_MISS if misses else _CLEAN_ROUNDS):
            if await self.target.patiently(partial(meeting, copies)):
                hits += 1
            else:
                misses += 1
        return hits > 0, misses < 2

    async def _ever_meets(self, meeting: Meeting, copies: int) -> bool:
        for _ in range(_ROUNDS_TO_RULE_OUT_CHANCE):
            if await self.target.patiently(partial(meeting, copies)):
                return True
        return False

    async def _is_served(self, meeting: Meeting, copies: int) -> bool:
        try:
            await self.target.patiently(partial(meeting, copies))
        except RejectedError:
            return False
        return True

    async def _best_hit(self, role: str, route: str, tokens: int) -> Hit:
        """The prompt is sent more often than there are replicas, so some replica gets it twice."""
        if (key := (role, route, tokens)) in self._hits:
            return self._hits[key]
        serve, call = self.target.must_serve, self._fresh(route, tokens)
        misses = [await serve(role, each) for each in (call, self._fresh(route, tokens), self._fresh(route, tokens))]
        fresh = min(misses, key=lambda miss: miss.first_token_seconds)
        best: Hit = "none"
        for _ in range(self.target.settings.max_replicas):
            if looks_cached(repeat := await serve(role, call), fresh, tokens, CLEAR_HIT_RATIO):
                best = "clear"
                break
            best = "faint" if looks_cached(repeat, fresh, tokens) else best
        self._hits[key] = best
        return best

    async def _load_slows(self, own: OwnLoad, route: str, tokens: int, working: float, copies: int) -> bool:
        target = self.target
        offset = target.rng.uniform(0.1, 0.3) * working
        tokens_out = target.settings.output_tokens
        probe, other = (target.call(route, target.text(SHORT_WORDS), tokens_out, offset) for _ in range(2))
        return await own.slows([*(self._fresh(route, tokens) for _ in range(copies)), probe], [other], 1)

    def _fresh(self, route: str, tokens: int) -> TimedCall:
        return self.target.call(route, self.target.text(tokens))
