"""Can a watcher tell from the sizes of a stream's writes how long its tokens are?"""

from partywall.audit.channels.watching import PATTERN_WORDS, Watching, repeated
from partywall.audit.target.caller import Transcript
from partywall.audit.trial.experiment import Checks, Plan
from partywall.audit.trial.observables import Observation, write_sizes
from partywall.audit.trial.victim import Act

_SHORT = "an as at be by do go he if in is it me my no of on or so to up us we".split()
_LONG = """administration characteristics circumstances communication construction contemporary development
environmental infrastructure international investigation opportunities organization participation performance
professional relationship responsibility significantly technology transportation understanding""".split()


class TokenLength(Watching):
    channel = "token-length"
    question = "how long an encrypted stream's tokens are, from the sizes of its writes"
    arms = ("short tokens", "long tokens")
    remedies = {"": "Pad streams to frames of one size: `pad_to_quantum: sensitive_requests` in `partywall serve`."}

    def plan(self) -> Plan:
        short, long = (repeated(self.target.rng.sample(words, PATTERN_WORDS)) for words in (_SHORT, _LONG))
        return Plan((self.continue_words(short), self.continue_words(long)), [])

    def observe(self, seen: list[Transcript]) -> Observation:
        return write_sizes(seen[0])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        bytes_per_token = len(seen[0].text.encode()) / self.output_tokens
        as_intended = bytes_per_token >= 8 if act.secret else bytes_per_token <= 4
        return {"intended": self.is_full_length(seen[0]) and as_intended}
