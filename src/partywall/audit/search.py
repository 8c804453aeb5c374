"""Screen each group of shapes, and name the features of those that leak."""

import asyncio
from collections.abc import Callable
from functools import partial

from partywall.audit.channels.resource import Resource
from partywall.audit.channels.reuse import Reuse
from partywall.audit.record.trials import SCREEN_TRIALS, Offered, Record
from partywall.audit.runner import Runner
from partywall.audit.shapes.bisection import ROUNDS, Round, smallest_leaking, tell_apart
from partywall.audit.shapes.features import FEATURES
from partywall.audit.shapes.groups import Group, groups_beside_the_prompt, load_groups, reuse_groups
from partywall.audit.shapes.offer import Offer
from partywall.audit.shapes.shape import IN_THE_PROMPT, Shape, described, holders, in_order, model_of, route_of
from partywall.audit.target.endpoint import RejectedError
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment

Screen = Reuse | Resource
_MOST_NAMED = 3
_CLOSE_FIRST = "other shapes leak already; close those leaks, and audit again"


class Search:
    def __init__(self, survey: Survey, record: Record, runner_for: Callable[[Experiment], Runner]) -> None:
        self._survey, self._target, self._record, self._runner_for = survey, survey.target, record, runner_for
        self._screens: list[Screen] = []
        self._culprits: list[tuple[str, Shape]] = []
        self._hits = 0
        self.seconds = 0.0
        """The screens take about this long if nothing leaks."""

    async def plan(self, leaking: set[str]) -> None:
        """Ask the server what it offers, and plan the screens. `leaking` names the channels whose plain shape leaks."""
        target, channels = self._target, self._target.settings.channels
        offer = self._offer = Offer(target, await self._survey.fitting_size(target.route))
        try:
            async with asyncio.timeout(target.settings.max_seconds):
                await offer.survey()
        except TimeoutError:
            raise RejectedError("the time cap was reached while the server was asked what it offers") from None
        if "cache" in channels:
            groups = groups_beside_the_prompt(offer) if "cache" in leaking else reuse_groups(offer, target.rng)
            if "cache" in leaking:
                self._culprits.append(("cache", Shape(["prompt"])))
            self._screens += [self._screen(Reuse, "cache", group) for group in groups]
        if (loads := [name for name in ("arrival", "batching") if name in channels]) and not leaking & {*loads}:
            self._screens += [self._screen(Resource, loads[0], group) for group in load_groups(offer, target.rng)]
        self.seconds = SCREEN_TRIALS * sum(screen.seconds_for_a_trial(offer) for screen in self._screens)
        routes = dict.fromkeys(route_of(cell, target) for cell in offer.largest)
        models = dict.fromkeys(model_of(cell, target) for cell in offer.largest)
        features = Shape().union(*(shape for shapes in offer.largest.values() for shape in shapes))
        unused = [f"the model {target.scrub(model)}" for model in target.models if model not in models]
        self._record.add(
            Offered(
                screens=[screen.name for screen in self._screens],
                routes=[*routes],
                models=[target.scrub(model) for model in models],
                features=in_order(features.intersection(FEATURES)),
                out_of_reach=unused + offer.unanswered,
            )
        )

    async def run(self) -> None:
        for screen in self._screens:
            runner = self._runner_for(screen)
            screen.shapes = [left for shape in screen.shapes if (left := self._unexplained(screen, shape)) is not None]
            if not screen.shapes or self._hits >= _MOST_NAMED:
                runner.stop(_CLOSE_FIRST, does_not_apply=True)
                continue
            await runner.prepare()
            await runner.run()
            if runner.found_a_leak:
                self._hits += 1
                await self._name(screen, runner.tellers())

    def _screen(self, kind: type[Screen], channel: str, group: Group) -> Screen:
        screen = kind(self._survey, channel, group.name, group.shapes, self._offer)
        screen.kind, screen.shape = "screen", group.meaning
        return screen

    def _unexplained(self, screen: Screen, shape: Shape) -> Shape | None:
        """Returns the shape without the switches that are known to leak, or None if nothing is left to try."""
        for channel, culprit in self._culprits:
            blamed = holders(culprit) if isinstance(screen, Reuse) else culprit.intersection(FEATURES)
            if channel == screen.channel and culprit - blamed <= shape:
                if not blamed:
                    return None
                shape -= IN_THE_PROMPT | {"auto-tool", "forced-tool"} if "prompt" in blamed else blamed
        return shape if holders(shape) or isinstance(screen, Resource) else None

    async def _name(self, screen: Screen, tellers: set[str]) -> None:
        """Bisect a leaking screen, then confirm the smallest shape by trials, so that only a shown leak is named."""
        culprit = await smallest_leaking(screen.shapes, partial(self._leaks, screen, tellers))
        named = type(screen).of_one(self._survey, screen.channel, culprit, self._offer)
        if named.name in self._record.setups or named.name in (each.name for each in self._screens):
            return
        named.kind, named.found_by, named.shape = "screen", screen.name, described(culprit, self._target)
        runner = self._runner_for(named)
        await runner.prepare()
        await runner.run()
        if runner.found_a_leak:
            self._culprits.append((screen.channel, culprit))

    async def _leaks(self, screen: Screen, tellers: set[str], shapes: list[Shape]) -> bool:
        if isinstance(screen, Reuse) and not any(map(holders, shapes)):
            return False
        part = type(screen)(self._survey, screen.channel, screen.variant, shapes, self._offer)
        part.kind = "screen"
        runner, rounds = self._runner_for(part), list[Round]()
        try:
            await part.prepare()
        except RejectedError:
            return False
        for total in ROUNDS:
            half = (total - len(rounds)) // 2
            rounds += await runner.play(self._target.rng.sample((0, 1), 2 * half, counts=(half, half)))
            if (answer := tell_apart(rounds, tellers)) is not None:
                break
        return bool(answer)
