"""Do the text and the logprobs of a fixed, greedy request follow another tenant's load?

A kernel may add numbers in another order when the batch has another shape, which changes their last bits.
"""

from partywall.audit.channels.batching import Batching
from partywall.audit.shapes.shape import Shape, request_for
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, UnavailableError
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.trial.experiment import Checks, Experiment, Plan, overlap
from partywall.audit.trial.observables import Observation, Ordinals
from partywall.audit.trial.victim import Act

_REPEATS = 4
# A new stop string never matches, and keeps a cache of whole replies from answering in the model's place.
_NEW_EACH_TIME = ("stop", "stop_sequences", "user")
_SHAPES = [Shape(["greedy", *new, *logprobs]) for logprobs in (["logprobs"], []) for new in (_NEW_EACH_TIME, ())]


class Numerics(Experiment):
    channel = "numerics"
    question = "whether another tenant is active, from the text and the logprobs of its own reply"
    arms = ("victim idle", "victim active")
    controls = Batching.controls
    remedies = {
        "": "Keep sensitive tenants' rows out of other tenants' forward passes: give them a backend of their own, "
        "or on vLLM use `sensitive_tenants: shares` with the default `batches`."
    }
    is_exact = may_not_apply = True

    async def prepare(self) -> None:
        self._question, self._ordinals = self.target.text(SHORT_WORDS), Ordinals()
        self.prompt_tokens = await self.survey.fitting_size(self.route)
        self.copies = await self.copies_by_either(await self.survey.loading_size(self.route))
        for shape in _SHAPES:
            try:
                alone = await self._alone(shape)
                break
            except RejectedError as error:
                if isinstance(error, RateLimitedError | UnavailableError) or shape == _SHAPES[-1]:
                    raise
        self._seconds = min(each.worked_until - each.sent for each in alone)
        texts, logprobs = ({each.text for each in alone}, {_logprobs(each) for each in alone})
        if len(texts) == _REPEATS:
            raise RejectedError("its greedy text is never the same twice, even when the victim is idle")
        if (texts, logprobs) == ({""}, {()}):
            raise RejectedError("its replies have no text and no logprobs")
        if logprobs == {()}:
            self.notes.append("The server gives no logprobs, so only its text was compared.")
        self._has_logprobs = len(logprobs) < _REPEATS
        if not self._has_logprobs:
            self.notes.append("Its logprobs are never the same twice, so only its text was compared.")
        self.observe(alone)

    async def _alone(self, shape: Shape) -> list[Transcript]:
        """Probe while the victim is idle. The first reply is dropped, since its prefill can round differently."""
        self._shape = shape
        return [await self.target.must_serve("prober", self._probe(0)) for _ in range(1 + _REPEATS)][1:]

    def _probe(self, offset: float) -> TimedCall:
        call = request_for(self._shape, self.target, self.target.text(SHORT_WORDS), 0, self._question)
        longer = self.target.call(self.route, self._question, 2 * self.target.settings.output_tokens)
        own = self.target.callers["prober"].identity.body
        return TimedCall(self.route, {k: v for k, v in call.body.items() if k not in own} | longer.body, offset)

    def plan(self) -> Plan:
        target, at = self.target, self.target.rng.uniform(0.05, 0.15) * self._seconds
        # The victim runs a stream beside the probe, then sends a long and a short prompt while the probe decodes.
        requests = [
            (SHORT_WORDS, 2 * target.settings.output_tokens, 0.0),
            (self.prompt_tokens, 1, at + 0.2 * self._seconds),
            (SHORT_WORDS, 1, at + 0.5 * self._seconds),
        ] * self.copies
        active = [target.call(self.route, target.text(words), tokens, start) for words, tokens, start in requests]
        return Plan(([], active), [self._probe(at)])

    def observe(self, seen: list[Transcript]) -> Observation:
        reply = seen[-1]
        observation = {"text_digest": self._ordinals.of("text", reply.text)}
        if self._has_logprobs:
            observation["text_logprobs_digest"] = self._ordinals.of("logprobs", _logprobs(reply))
        return dict(observation) if reply.served else dict.fromkeys(observation)

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        return {"together": any(overlap(outcome, seen[0]) for outcome in act.outcomes)} if act.secret else {}


def _logprobs(reply: Transcript) -> tuple[int, ...]:
    return tuple(digest for path, digest in sorted(reply.digests.items()) if "logprob" in path)
