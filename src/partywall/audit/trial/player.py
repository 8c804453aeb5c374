"""Play an experiment's trials against the server.

Invariants: a trial is fully planned before its secret is drawn; the prober acts the same whatever the secret is; and
every trial that begins is handed back, in its order.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from partywall.audit.target.caller import Transcript
from partywall.audit.target.endpoint import RejectedError
from partywall.audit.trial.experiment import Experiment, Plan
from partywall.audit.trial.victim import Act, Script, Victim
from partywall.net.clock import now, sleep_until

_LEAD_SECONDS = (0.006, 0.016)
# With more aged trials at once, their entries could evict each other from a small cache.
_AGED_AT_ONCE = 20
# One batch holds more trials than a screen needs, since `look_back` can spoil the next batch.
_LOOKED_BACK_ON = 65
_MOST_OPEN = 3


class Played(NamedTuple):
    plan: Plan
    act: Act
    seen: list[Transcript]


class Player:
    def __init__(self, experiment: Experiment, victim: Victim) -> None:
        self._experiment, self._victim, self._target = experiment, victim, experiment.target
        self._open: deque[tuple[Plan, int, list[Transcript]]] = deque()
        """The victims of these trials may still be receiving padding. The int is the number of the trial's script."""

    @property
    def batch(self) -> int:
        """Returns how many trials are best played in one call of `play`."""
        return _AGED_AT_ONCE if self._experiment.age else _LOOKED_BACK_ON if self._experiment.looks_back else 1

    async def play(self, arms: list[int | None]) -> list[Played]:
        """Play a trial for each arm; None lets the victim draw it. The last few may be returned by a later call."""
        experiment, played = self._experiment, []
        for arm in arms:
            await self._target.throttle.wait()
            plan, start = experiment.plan(), now() + self._target.rng.uniform(*_LEAD_SECONDS)
            probing = self._probing(Plan(plan.arms, []) if experiment.age else plan, start)
            script = await self._victim.begin(Script(start, plan.arms, arm))
            self._open.append((plan, script, await probing()))
            if experiment.skips_padding:
                await sleep_until(start + max(call.offset for call in plan.arms[1]) + experiment.after_victim())
            played += await self._close(_MOST_OPEN * experiment.skips_padding)
        if experiment.looks_back and None in arms:
            with contextlib.suppress(RejectedError):
                await experiment.look_back()
        return await self._probe_later(played) if experiment.age else played

    async def finish(self) -> list[Played]:
        return await self._close(0)

    async def _close(self, most_open: int) -> list[Played]:
        played = []
        while len(self._open) > most_open:
            plan, script, probes = self._open.popleft()
            act = await self._victim.reveal(script)
            unexpected = [each for each in act.outcomes + probes if each.status not in self._experiment.refusals]
            self._target.throttle.note(unexpected or probes[:1], plan.requests)
            played.append(Played(plan, act, probes if plan.probes else act.outcomes))
        return played

    async def _probe_later(self, planted: list[Played]) -> list[Played]:
        await asyncio.sleep(self._experiment.age)
        played = []
        for plan, act, _ in planted:
            await self._target.throttle.wait()
            self._target.throttle.note(seen := await self._probing(plan, now())(), len(plan.probes))
            played.append(Played(plan, act, seen))
        return played

    def _probing(self, plan: Plan, start: float) -> Callable[[], Awaitable[list[Transcript]]]:
        """Encode the probes' bodies now, so that they leave on time, and return a function that sends them."""
        prober = self._target.callers[self._experiment.prober]
        calls = [partial(prober.call, call, start, prober.prepare(call)) for call in plan.probes]
        return lambda: asyncio.gather(*(call() for call in calls))
