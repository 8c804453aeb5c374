"""Check one route's partition by its behaviour, since an engine accepts any field and may ignore it.

A route passes only on positive evidence: another partition misses a prompt that the same partition is
seen to hit. The engine's own counts decide where it gives them, and the clock otherwise.
"""

import random
from typing import NamedTuple

from partywall.gateway.engine.adapters.adapter import CanaryStep
from partywall.gateway.engine.backend import Backend
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.ticket import Ticket, Unattended
from partywall.gateway.refusal import Refusal
from partywall.isolation.calendar import Demand
from partywall.isolation.costs import Costs
from partywall.isolation.partition import single_use_salt
from partywall.wire.dialect import Dialect, Stamp
from partywall.wire.shape import encode
from partywall.wire.words import random_text

_USUAL_WORDS = 300
_LONG_WORDS = 2400
# llama.cpp reuses single tokens and counts them, so a short canary is as good, and disturbs less.
_SLOT_WORDS = 48
_FEWEST_WORDS = 24
_MOST_WORDS = 4800
_BYTES_PER_WORD = 5
_ENVELOPE_BYTES = 100
_LATER_TURNS = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
_TIMED_ROUNDS = 7
_STARK_ROUNDS = 3
_FAST = 0.8
_STARKLY_FAST = 0.55
_rng = random.SystemRandom()


class _Reading(NamedTuple):
    step: CanaryStep
    seconds: float
    counted: bool | None
    """Whether the engine's counts show a hit; None if it gives none."""
    disturbed: bool
    """A tenant took the slot between two steps."""


class RouteCheck:
    def __init__(self, backend: Backend, dialect: Dialect, model: str) -> None:
        self._backend, self._dialect, self._model = backend, dialect, model
        self._steps = backend.adapter.canary_steps(backend.total_slots)
        plan = backend.plan
        self._host = plan.batch_mates[min(plan.batch_mates)][0]
        self._slots = backend.slots_for(self._host)
        most = _SLOT_WORDS if backend.pins_slots else _MOST_WORDS
        self._most_words = max(_FEWEST_WORDS, min(most, plan.largest_request // _BYTES_PER_WORD))
        while backend.gate and self._most_words > 1 and not self._fits_a_turn(self._most_words):
            self._most_words = self._most_words * 9 // 10

    def _fits_a_turn(self, words: int) -> bool:
        assert self._backend.gate
        envelope = _ENVELOPE_BYTES * (1 + self._backend.config.secret_prefix) + len(self._model)
        costs = Costs(self._host.rules.timing, envelope + _BYTES_PER_WORD * words)
        return costs.tokens_within(self._backend.gate.calendar.usable(self._host.turn)) > 0

    async def run(self) -> Finding:
        # Where the pass is "nothing was faster", no hit shows that the canary was long enough to matter.
        usual = _USUAL_WORDS if self._backend.plan.expects_reuse else _LONG_WORDS
        words, finding = min(usual, self._most_words), Finding.NOT_SERVED
        while True:
            try:
                finding = await self._judge(words)
            except Refusal as refusal:
                if refusal.status >= 500:
                    raise
                if refusal.status == 404 or finding is not Finding.NOT_SERVED or words < 2 * _FEWEST_WORDS:
                    return finding
                self._most_words = words = words // 2
                continue
            if finding in (Finding.PASSED, Finding.LEAKS) or words >= self._most_words:
                return finding
            words = min(4 * words, self._most_words)

    async def _judge(self, words: int) -> Finding:
        expects_reuse = self._backend.plan.expects_reuse
        hit_ratios: list[float] = []
        miss_ratios: list[float] = []
        for _ in range(_TIMED_ROUNDS):
            first, *readings = await self._round(words)
            hits = [reading for reading in readings if reading.step.expect == "hit" and expects_reuse]
            misses = [reading for reading in readings if reading.step.expect and reading not in hits]

            if any(reading.counted for reading in misses):
                return Finding.LEAKS
            if first.counted is not None and self._backend.pins_slots:
                # llama.cpp always counts, so a repeat that it does not count was not reused.
                return Finding.PASSED if all(hit.counted or hit.disturbed for hit in hits) else Finding.NO_REUSE
            if hits and all(hit.counted for hit in hits):
                return Finding.PASSED
            fastest_miss = min(reading.seconds for reading in misses)
            miss_ratios.append(fastest_miss / max(first.seconds, 1e-9))
            hit_ratios += [hit.seconds / max(min(first.seconds, fastest_miss), 1e-9) for hit in hits]
            if len(hit_ratios) == _STARK_ROUNDS and max(hit_ratios) < _STARKLY_FAST and min(miss_ratios) > _FAST:
                return Finding.PASSED
        fast_misses, fast_hits = (sum(ratio < _FAST for ratio in ratios) for ratios in (miss_ratios, hit_ratios))
        if fast_misses >= _TIMED_ROUNDS - 1:
            return Finding.LEAKS
        if not expects_reuse:
            return Finding.PASSED if fast_misses <= _TIMED_ROUNDS // 3 else Finding.UNCLEAR
        if fast_hits >= _TIMED_ROUNDS - 1 and fast_misses <= _TIMED_ROUNDS // 2:
            return Finding.PASSED
        return Finding.NO_REUSE if fast_hits <= 1 else Finding.UNCLEAR

    async def _round(self, words: int) -> list[_Reading]:
        # A common opening lets an engine that looks for similar prompts find these.
        texts = {step.text: f"Canary: {random_text(_rng, words)}" for step in self._steps}
        salts = {step.partition: single_use_salt() for step in self._steps}
        return [await self._send(step, texts[step.text], words, salts[step.partition]) for step in self._steps]

    async def _send(self, step: CanaryStep, text: str, words: int, salt: str) -> _Reading:
        backend, dialect = self._backend, self._dialect
        request = dialect.rebuild_request({"model": self._model, **dialect.simple_request(text, 1)})
        if backend.config.secret_prefix and "messages" in request:
            # Some templates move the system text, and with it the prefix, into the last turn.
            request["messages"] += _LATER_TURNS
        demand = Demand(Costs(self._host.rules.timing, len(encode(request))), 1, self._host.turn)
        slots = self._slots if step.slot is None else range(step.slot, step.slot + 1)
        # Where tenants' scope is `none`, check that instead: no request may reuse anything.
        reuse = backend.plan.expects_reuse
        ticket = Ticket(
            backend,
            dialect,
            request,
            Stamp("", 0, ""),
            demand,
            salt if reuse else None,
            slots,
            force_reuse=step.force_reuse and reuse,
        )
        answer = await fetch(ticket, Unattended(), Unattended())
        counted = None
        if (usage := answer.usage) and usage.cached is not None:
            # By what was left to compute: a chat template may be cached whoever sent it.
            counted = usage.cached > 0 and usage.prompt - usage.cached < words * 2 / 3
        return _Reading(step, answer.first_seconds, counted, not answer.slot_was_warm)
