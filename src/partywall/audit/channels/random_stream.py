"""Can a co-tenant count another tenant's tokens in its own sampled text?

An engine may draw all requests without a seed from one random stream, which starts at seed 0. A reply with that seed
then shows the whole stream, and a later reply's place in it shows how many tokens were drawn in between.
"""

import math
from collections import defaultdict

from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.endpoint import RejectedError
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Plan
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act

_PROMPT = "Write some words."
_PROBE_TOKENS, _EASY_TOKENS, _VICTIM_TOKENS = 36, 10, 9
_FIRST_LENGTH, _LONGEST, _LOOKING_SECONDS = 256, 8000, 10.0
# At this temperature, one random draw gives the same token with about this probability, whatever text came before.
_TEMPERATURE, _SAME = 2, 0.35
_MOST_REPEATS = 3
_FALSE_FINDS = 1000
"""A reply from another stream is matched by mistake about once in this many tries."""
_LOCATED = Control(
    "the probe was found in the stream of seed 0",
    "The server does share one stream, and has moved it beyond what a reply can show. Restart it, and audit again.",
)


def place_in(stream: list[str], pieces: list[str]) -> int | None:
    """Returns the likeliest offset of the pieces in the stream, or None if unsure. Rare tokens weigh more."""
    places, odds = defaultdict(list), defaultdict[int, float](float)
    for place, piece in enumerate(stream):
        places[piece].append(place)
    # A model can repeat a token without any shared stream, so each token counts only a few times.
    counted = [(number, piece) for number, piece in enumerate(pieces) if pieces[:number].count(piece) < _MOST_REPEATS]
    for number, piece in counted:
        for place in places[piece]:
            odds[place - number] += math.log1p(_SAME / (1 - _SAME) * len(stream) / len(places[piece]))
    best = max(odds, key=odds.__getitem__, default=0)
    is_sure = odds[best] + len(counted) * math.log(1 - _SAME) > math.log(_FALSE_FINDS * max(1, len(stream)))
    return best if is_sure else None


class RandomStream(Experiment):
    channel = "arrival"
    kind = "screen"
    is_urgent = looks_back = True
    question = "how many tokens another tenant sampled"
    arms = ("victim sampled 1 token", f"victim sampled {_VICTIM_TOKENS}")
    shape = "sampled text, from a random stream that all requests share"
    controls = {"victim_first": VICTIM_FIRST, "located": _LOCATED}
    remedies = {"": "Give every request a seed of its own, as `partywall serve` does."}

    _place: int | None = None
    _drawn = 0
    """By the audit's own count, at most this many tokens have been drawn from the stream."""

    async def prepare(self) -> None:
        target = self.target
        self._most = min(_LONGEST, (target.context_tokens or 2048) - 100)
        first, probe = [(await target.must_serve("prober", self._sampled(_PROBE_TOKENS))).tokens for _ in range(2)]
        if first == probe:
            raise RejectedError("it gives the same text twice, so it does not sample")
        # The length doubles each time, since each reading advances the common stream by its own length.
        length = _FIRST_LENGTH
        while await self._read_stream(length) < _LOOKING_SECONDS / 4 and length < self._most:
            if place_in(self._stream, probe) is not None:
                break
            length *= 2
        if (place := place_in(self._stream, probe)) is None:
            raise RejectedError(
                f"its sampled text is not among the first {len(self._stream):,} tokens of seed 0. Either requests "
                "share no such stream, or the server has sampled more than that since it started"
            )
        self._drawn += place
        # Shorter probes use up less of the stream.
        is_easy = place_in(self._stream, probe[:_EASY_TOKENS]) == place and probe == self._stream[place:][: len(probe)]
        self._probe_tokens = _EASY_TOKENS if is_easy else _PROBE_TOKENS
        await self.time_victim(lambda: [self._sampled(_VICTIM_TOKENS)])

    async def look_back(self) -> None:
        """Read the stream after the trials, since reading draws from it and would move later probes out of range."""
        if len(self._stream) < self._most:
            await self._read_stream(self._drawn)

    async def _read_stream(self, tokens: int) -> float:
        reply = await self.target.must_serve("prober", self._sampled(min(self._most, tokens), seed=0))
        self._stream = reply.tokens
        return reply.seconds

    def _sampled(self, tokens: int, offset: float = 0.0, **fields: int) -> TimedCall:
        self._drawn += tokens
        sampling = self.target.sampling(self.route, _TEMPERATURE)
        return self.target.call(self.route, _PROMPT, tokens, offset, **sampling, **fields)

    def plan(self) -> Plan:
        arms = [self._sampled(1)], [self._sampled(_VICTIM_TOKENS)]
        return Plan(arms, [self._sampled(self._probe_tokens, self.after_victim())])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        return super().check(plan, act, seen) | {"located": place_in(self._stream, seen[-1].tokens) is not None}

    def observe(self, seen: list[Transcript]) -> Observation:
        place = place_in(self._stream, seen[-1].tokens)
        previous, self._place = self._place, place
        return {"text_place_step": None if place is None or previous is None else place - previous}
