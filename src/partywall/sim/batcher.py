"""A simulated scheduler, after vLLM's: running requests first, prompts in chunks, a prefix cache, and preemption."""

import bisect
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from collections.abc import Sequence as Keys
from dataclasses import dataclass, field

from partywall.controls.shares.core.credit import Grant, Want, Wants
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL, Capacity, Table

Cache = OrderedDict[Hashable, None]


def evict(cache: Cache, kept: int) -> None:
    while len(cache) > max(0, kept):
        cache.popitem(last=False)


@dataclass(eq=False, slots=True)
class Sequence:
    id: str
    prompt: int
    output: int
    blocks: Keys[Hashable] = ()
    """Each whole block of the prompt has a key, which covers the salt and all earlier blocks."""
    cache: Cache | None = None
    """The blocks are kept in this cache, whose owner evicts from it. With None they use the batcher's spare blocks."""
    priority: int = 0
    known: int = 0
    """This many tokens count as cached, whatever the lookup of the blocks finds."""
    ready: bool = True
    """A sequence is not ready while its grammar is being compiled."""
    mask: float = 0.0
    """The grammar's mask takes this many seconds for each token."""
    batch: Work = field(default_factory=Work)
    """This forward pass made the latest token. Only `Stepper.settle_with_marks` sets it."""
    cached: int | None = None
    computed: int = 0
    produced: int = 0
    """This count is out of date while `origin` is set; use `Batcher.produced`."""
    origin: int | None = None
    """While the sequence decodes, it has produced the batcher's round less `origin` tokens. Otherwise this is None."""


class Batcher:
    """A batcher implements the dispatcher's `Queue`.

    Decoding sequences advance together, one token a round, so simulating a step costs the same however many there are.
    """

    def __init__(self, block: int) -> None:
        self._block = block
        self._decoding: list[Sequence] = []
        self._reading: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()
        self._cache = Cache()
        self._endings: list[tuple[int, int, Sequence]] = []
        self._serial = itertools.count()
        self._round = self._served = 0
        self._held = self._held_by_decoding = 0
        self.largest = 0

    @property
    def is_idle(self) -> bool:
        return not (self._decoding or self._reading or self._waiting)

    @property
    def sampled(self) -> list[Sequence]:
        """Returns the sequences that get a token from the step that is under way."""
        return self._decoding[: self._served] + [each for each in self._reading if each.computed == self.size(each)]

    @property
    def decoding(self) -> Work:
        return Work(len(self._decoding), len(self._decoding), self._held_by_decoding, self._held_by_decoding)

    @property
    def steady_rounds(self) -> int:
        """Returns how many rounds can pass before a request ends or the memory is full."""
        return min(self._endings[0][0] - self._round - 1, (self.largest - self._held) // len(self._decoding) - 1)

    def decode(self, rounds: int) -> None:
        self._round += rounds
        self._held += rounds * len(self._decoding)
        self._held_by_decoding += rounds * len(self._decoding)

    def resize(self, part: Capacity) -> None:
        self.largest = part.blocks * self._block
        while self._held > self.largest or len(self._decoding) + len(self._reading) > part.sequences:
            self._preempt_newest()
        evict(self._cache, (self.largest - self._held) // self._block)
        self._endings = []
        for request in self._decoding:
            self._expect_end(request)

    def is_ready(self, request: Sequence) -> bool:
        return request.ready

    def produced(self, request: Sequence) -> int:
        return request.produced if request.origin is None else self._round - request.origin

    def size(self, request: Sequence) -> int:
        return request.prompt + self.produced(request)

    def add(self, request: Sequence) -> None:
        bisect.insort(self._waiting, request, key=lambda each: each.priority)

    def remove(self, request: Sequence) -> None:
        size = self.size(request)
        if request.origin is not None:
            self._decoding.remove(request)
            request.produced, request.origin = self.produced(request), None
            self._held_by_decoding -= size
        elif request in self._reading:
            self._reading.remove(request)
        else:
            if request in self._waiting:
                self._waiting.remove(request)
            return
        self._held -= size
        self._keep_prefix(request)

    withdraw = remove

    def look_up(self, request: Sequence) -> int:
        cache = self._cache_of(request)
        hits = next((i for i, key in enumerate(request.blocks) if key not in cache), len(request.blocks))
        return hits * self._block

    def wants(self) -> Wants:
        return Wants(self._wanted())

    def _wanted(self) -> Iterator[Want]:
        if decoding := len(self._decoding):
            yield 1, self._held_by_decoding // decoding, decoding
        for request in self._reading:
            yield self.size(request) - request.computed, request.computed, 1
        for request in self._waiting:
            yield self.size(request), self.size(request), 1

    def schedule(self, grant: Grant) -> Work:
        decoding, reading = self._decoding, self._reading
        while self._held + len(decoding) > self.largest and len(decoding) + len(reading) > 1:
            self._preempt_newest()
        served = self._served = min(len(decoding), grant.tokens)
        context = self._held_by_decoding if served else 0
        if 0 < served < len(decoding):
            context -= sum(map(self.size, decoding[served:]))
        tokens, attention, rows, chunks = served, context, 0, 0
        while tokens < grant.tokens:
            if rows == len(reading) and not (len(decoding) + rows < grant.sequences and self._start_next()):
                break
            request = reading[rows]
            new = min(self.size(request) - request.computed, grant.tokens - tokens)
            context += request.computed
            attention += new * (request.computed + new // 2)
            request.computed += new
            tokens += new
            rows += 1
            chunks += new > 1
        return Work(tokens, served + rows, context, attention, chunks)

    def settle(self) -> tuple[list[Sequence], list[Sequence]]:
        """End the step. Return the sequences that got their first token, and those that finished and were removed."""
        begun, finished = [], []
        if served := self._served:
            self._served = 0
            self._round += 1
            self._held += served
            self._held_by_decoding += served
            for request in self._decoding[served:]:
                request.origin = self._round - self.produced(request) + 1
        while self._reading and self._reading[0].computed == self.size(self._reading[0]):
            self._decoding.append(request := self._reading.pop(0))
            request.origin = self._round - request.produced - 1
            self._held += 1
            self._held_by_decoding += self.size(request)
            self._keep_prefix(request)
            self._expect_end(request)
            if not request.produced:
                begun.append(request)
        while self._endings and self._endings[0][0] <= self._round:
            request = heapq.heappop(self._endings)[2]
            if request.origin is not None and self._tokens_left(request) > 0:
                self._expect_end(request)  # The request got no token in some rounds, so it ends later.
            elif request.origin is not None:
                self.remove(request)
                finished.append(request)
        return begun, finished

    def _tokens_left(self, request: Sequence) -> int:
        return min(request.output, self.largest - request.prompt) - self.produced(request)

    def _expect_end(self, request: Sequence) -> None:
        heapq.heappush(self._endings, (self._round + self._tokens_left(request), next(self._serial), request))

    def _start_next(self) -> bool:
        if not self._waiting or self._held + len(self._decoding) + self.size(self._waiting[0]) > self.largest:
            return False
        request = self._waiting.popleft()
        request.computed = min(max(self.look_up(request), request.known), self.size(request) - 1)
        request.cached = request.computed if request.cached is None else request.cached
        self._reading.append(request)
        self._held += self.size(request)
        evict(self._cache, (self.largest - self._held) // self._block)
        return True

    def _preempt_newest(self) -> None:
        request = (self._reading or self._decoding)[-1]
        self.remove(request)
        self._waiting.appendleft(request)

    def _cache_of(self, request: Sequence) -> Cache:
        return self._cache if request.cache is None else request.cache

    def _keep_prefix(self, request: Sequence) -> None:
        cache = self._cache_of(request)
        # A prompt's end is evicted before its beginning.
        for key in reversed(request.blocks[: request.computed // self._block]):
            cache[key] = None
            cache.move_to_end(key)


class Batchers:
    """This implements the dispatcher's `Engine`, with a batcher for each share."""

    is_invariant = False
    cannot_join: str | None = None

    def __init__(self, whole: Capacity, block: int) -> None:
        self.whole, self.block = whole, block
        self.shares: dict[str, Batcher] = {}
        self.resize(None, {POOL: whole})

    def queue(self, share: str) -> Batcher:
        return self.shares[share]

    def prepare(self, table: Table | None) -> None:
        """A simulated share takes no time to build."""

    def tokens_in(self, part: Capacity) -> int:
        return part.blocks * self.block

    def resize(self, table: Table | None, parts: dict[str, Capacity]) -> None:
        self.shares = {name: self.shares.get(name) or Batcher(self.block) for name in parts}
        for name, part in parts.items():
            self.shares[name].resize(part)
