"""Ask a server what it offers: its routes and models, and the largest request that each takes from both keys."""

import contextlib
from dataclasses import dataclass, field

from partywall.audit.shapes.content import Content
from partywall.audit.shapes.features import FEATURES, OVERWRITTEN
from partywall.audit.shapes.shape import BRIEF_WORDS, MODELS, Shape, in_order, model_of, request_for, route_of
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.endpoint import LONGEST_WAIT, RejectedError, Target, Unserved
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.target.style import styles
from partywall.net.clock import now
from partywall.net.response import NetworkError
from partywall.wire.dialect import dig
from partywall.wire.routes import DIALECTS, MODEL_ROUTES, dialect_at
from partywall.wire.shape import object_or_empty

_NO_SUCH_ROUTE = (401, 403, 404, 405, 501)
_TRIES = 3
# Four texts of 1,200 words are each longer than the usual minimum of a provider's cache.
_LONG_WORDS, _USUAL_LONG, _QUICK_SECONDS, _SLOW_SECONDS = (300, 600, 1200, 2400, 4800, 9600), 4800, 0.15, 2.0
_PART_OF_CONTEXT, _UNKNOWN_CONTEXT, _FEWEST_TOKENS = 0.7, 16_384, 64
_MOST_AT_ONCE = 16


@dataclass
class Offer:
    target: Target
    words: int
    """A prompt has this many words unless its shape is `long`."""
    largest: dict[Shape, list[Shape]] = field(default_factory=dict)
    """The largest requests are keyed by cell (a route and a model). Features that exclude each other need several."""
    unanswered: list[str] = field(default_factory=list)
    """The server offers these, or may do so, but the audit cannot try them."""
    at_once: int = 1
    seconds_alone: float = 0.0
    seconds: float = 0.0
    """`seconds_alone` times a trial of one shape, and `seconds` is per shape in a trial of `at_once` shapes."""

    _refused: set[str] = field(default_factory=set)

    async def survey(self) -> None:
        target = self.target
        await self.size_requests()
        await target.serves_every_key(target.route)
        models = [] if target.settings.model else [*zip(MODELS, target.models, strict=False)]
        for model in [Shape(), *(Shape([switch]) for switch, name in models if name != target.model)]:
            for route in sorted(MODEL_ROUTES, key=lambda route: route != target.route):
                if not (cell := model | {route} - {target.route}) or await self.serves(cell):
                    self.largest[cell] = await self._largest_requests(cell)
        await target.serves_every_key(target.route)  # A server that has failed meanwhile seems to offer nothing.
        await self._time_requests()
        await self._read_other_routes()

    async def serves(self, cell: Shape) -> bool:
        target, route = self.target, route_of(cell, self.target)
        known = target.styles.get(route)
        for style in [known] if known else styles(DIALECTS[route]):
            target.styles[route] = style
            if not (refusal := await self._refusal(self._call(cell))):
                return True
            if refusal.transient or refusal.status in _NO_SUCH_ROUTE:
                break
        if _has_failed(refusal):
            self.unanswered.append(f"the {route} route of {target.scrub(model_of(cell, target))}, which failed")
        if not known:
            del target.styles[route]
        return False

    async def accepted(self, switches: list[str], kept: Shape) -> Shape:
        """Returns `kept` plus as many switches as the server accepts with it, preferring the earlier ones."""
        if not switches or not (refusal := await self._refusal(self._call(kept.union(switches)))):
            return kept.union(switches)
        if len(switches) == 1:
            if _has_failed(refusal) and switches[0] not in self._refused:
                self.unanswered.append(f"the feature {switches[0]}, on which the server failed")
            self._refused |= {*switches}
            return kept
        # What was refused before is likely to be so again, and a refusal is quicker than a reply.
        first = [name for name in switches if name not in self._refused]
        first = first if 0 < len(first) < len(switches) else switches[: len(switches) // 2]
        return await self.accepted([name for name in switches if name not in first], await self.accepted(first, kept))

    async def fitted(self, shape: Shape) -> Shape:
        """Drop the features that the server refuses. A subset of an accepted request can lack a field that it needs."""
        return await self.accepted(in_order(shape.intersection(FEATURES)), shape.difference(FEATURES))

    async def takes(self, shape: Shape, words: int) -> bool:
        return words <= BRIEF_WORDS or not await self._refusal(self._call(shape, words=words))

    async def size_requests(self) -> None:
        target = self.target
        if target.long_words:
            return
        context, target.long_words = target.context_tokens or _UNKNOWN_CONTEXT, self.words
        short = await target.must_serve("victim", self._call(Shape()))
        most = int(_PART_OF_CONTEXT * context)
        for words in dict.fromkeys(min(words, most) for words in _LONG_WORDS if words > self.words):
            outcome = await self._answer("victim", target.call(target.route, target.text(words * 9 // 8)))
            if not outcome.served:
                break
            target.long_words, extra = words, outcome.first_token_seconds - short.first_token_seconds
            if extra > (_QUICK_SECONDS if words >= _USUAL_LONG else _SLOW_SECONDS / 2):
                break
        # Only a stream can be ended early.
        target.most_tokens = context - 2 * _FEWEST_TOKENS if short.token_times else _FEWEST_TOKENS
        while target.most_tokens > _FEWEST_TOKENS:
            if (await self._answer("prober", self._call(Shape(["most-tokens"]), is_probe=True))).served:
                break
            target.most_tokens //= 2

    async def _largest_requests(self, cell: Shape) -> list[Shape]:
        route = route_of(cell, self.target)
        # The operator's own fields may be what tells the keys apart.
        taken = {name for caller in self.target.callers.values() for name in caller.identity.body}
        sample = Content("", route, Shape(), 1)
        left = [name for name, f in FEATURES.items() if route in f.routes and not taken & f.fields(sample).keys()]
        requests: list[Shape] = []
        while (more := await self.accepted(left, cell)) != cell:
            more -= {name for name, winners in OVERWRITTEN.items() if more & winners}
            rest = requests[0].difference(more, *(OVERWRITTEN.get(name, ()) for name in more)) if requests else ()
            requests.append(await self.accepted(in_order(rest), more))
            left = [name for name in left if name not in more]
        return requests

    async def _time_requests(self) -> None:
        """Several shapes share a trial where that saves most of the time, as it does behind a fixed delay."""
        largest = next(iter(self.largest.get(Shape(), ())), Shape())

        async def seconds_for(count: int) -> float:
            began = now()
            for role in ("victim", "prober"):
                await self.target.send(role, [self._call(largest) for _ in range(count)])
            return (now() - began) / count

        self.seconds = self.seconds_alone = min([await self.target.patiently(lambda: seconds_for(1)) for _ in range(2)])
        interval = self.target.throttle.interval
        with contextlib.suppress(Unserved):
            for count in (_MOST_AT_ONCE // 4, _MOST_AT_ONCE) if not interval else ():
                if (seconds := await seconds_for(count)) > min(self.seconds_alone / 2, self.seconds):
                    break
                self.at_once, self.seconds = count, seconds
        self.target.throttle.interval = interval

    async def _read_other_routes(self) -> None:
        with contextlib.suppress(NetworkError, TimeoutError, RejectedError):
            paths = object_or_empty((await self.target.callers["prober"].get("/openapi.json"))[1]).get("paths")
            others = [
                path
                for path in (paths if type(paths) is dict else ())
                if dig(paths, path, "post") and not dialect_at(path)
            ]
            self.unanswered += [f"the route {self.target.scrub(path)}" for path in others[:64]]

    def _call(self, shape: Shape, is_probe: bool = False, words: int = 0) -> TimedCall:
        text, words = self.target.text, words or min(self.words, BRIEF_WORDS * 9 // 8)
        return request_for(shape, self.target, text(SHORT_WORDS), words, text(SHORT_WORDS), is_probe=is_probe)

    async def _refusal(self, call: TimedCall) -> Transcript | None:
        for role in ("victim", "prober"):
            if not (outcome := await self._answer(role, call)).served:
                return outcome
        return None

    async def _answer(self, role: str, call: TimedCall) -> Transcript:
        """Retry while the server is busy, away or failing. A failure that persists is put down to this request."""
        for _ in range(_TRIES):
            try:
                return (await self.target.send(role, [call]))[0]
            except Unserved as failure:
                if not _has_failed(outcome := failure.outcome):
                    break
            if outcome.retry_after > LONGEST_WAIT:
                self.target.throttle.free_at = now()
                break
            await self.target.serves_every_key(self.target.route)
        return outcome


def _has_failed(outcome: Transcript | None) -> bool:
    """Returns whether the server failed, as opposed to refusing a request that it does not support."""
    return bool(outcome and (outcome.transient or (outcome.status >= 500 and outcome.status not in _NO_SUCH_ROUTE)))
