"""The base of experiments that send requests of given shapes."""

from typing import Self

from partywall.audit.shapes.features import FEATURES
from partywall.audit.shapes.offer import Offer
from partywall.audit.shapes.shape import Shape, described, in_order, model_of, name_of, route_of
from partywall.audit.target.caller import Transcript
from partywall.audit.target.endpoint import RejectedError
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment
from partywall.audit.trial.observables import CoTenantView, Observation


class Shaped(Experiment):
    def __init__(self, survey: Survey, channel: str, variant: str, shapes: list[Shape], offer: Offer | None) -> None:
        """With no `offer`, the server has not been asked yet whether it takes these shapes."""
        super().__init__(survey, route_of(shapes[0], survey.target), variant)
        self.channel, self.shapes, self._offer = channel, shapes, offer
        self.is_offered = bool(offer)
        self._views = [CoTenantView() for _ in shapes]

    @classmethod
    def of_one(cls, survey: Survey, channel: str, shape: Shape, offer: Offer | None = None) -> Self:
        return cls(survey, channel, name_of(shape) or "prompt", [shape], offer)

    async def fit_shapes(self) -> None:
        target = self.target
        if self._offer:
            self.shapes = [await self._offer.fitted(shape) for shape in self.shapes]
        else:
            self.shape = described(self.shapes[0], target)
            if model_of(self.shapes[0], target) == target.model and "model-" in self.variant:
                raise RejectedError("`model-N` must be the position of another model in the server's list")
            await target.try_route(target.route)
            if self.shapes[0] & {"long", "most-tokens"}:
                await Offer(target, await self.survey.fitting_size(target.route)).size_requests()
        cells = {each for shape in self.shapes for each in (route_of(shape, target), model_of(shape, target))}
        self.sent = [*sorted(map(target.scrub, cells)), *in_order(Shape().union(*self.shapes).intersection(FEATURES))]

    def observe_shapes(self, seen: list[Transcript], each: int) -> Observation:
        """`seen` holds `each` consecutive probes for every shape."""
        observation: Observation = {}
        for number, view in enumerate(self._views[: len(self.shapes)]):
            own, mark = seen[number * each :][:each], f" #{number + 1}" * (len(self.shapes) > 1)
            observation |= {name + mark: value for name, value in view.observe_copies(own).items()}
        return observation
