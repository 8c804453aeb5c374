"""Can a watcher tell from a stream's rhythm how predictable its text is?"""

from partywall.audit.channels.watching import PATTERN_WORDS, PROMPT_WORDS, Watching, repeated, share_foreseen
from partywall.audit.target.caller import Transcript
from partywall.audit.trial.experiment import Checks, Plan
from partywall.audit.trial.observables import Observation, write_rhythm
from partywall.audit.trial.victim import Act
from partywall.wire.words import WORDS

# After random words alone, a small model repeats the last one. This makes it write a new sentence.
_SENTENCE_WORDS = 7
_SENTENCE = "\n\nThe {} and the {} are"


class Speculation(Watching):
    channel = "speculation"
    question = "how predictable an encrypted stream's text is, from its rhythm"
    arms = ("unpredictable text", "predictable text")
    remedies = {
        "": "Serve sensitive tenants from a backend without speculative decoding "
        "(`speculative_decoding: off_for_sensitive`), or pad their streams (`padded`)."
    }

    def plan(self) -> Plan:
        sample = self.target.rng.sample
        prose = sample(WORDS, PROMPT_WORDS - _SENTENCE_WORDS)
        prose[-1] += _SENTENCE.format(*sample(WORDS, 2))
        return Plan((self.continue_words(prose), self.continue_words(repeated(sample(WORDS, PATTERN_WORDS)))), [])

    def observe(self, seen: list[Transcript]) -> Observation:
        return write_rhythm(seen[0])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        share = share_foreseen(plan.arms[act.secret][0].body["prompt"], seen[0].text)
        return {"intended": self.is_full_length(seen[0]) and (share >= 0.6 if act.secret else share <= 0.3)}
