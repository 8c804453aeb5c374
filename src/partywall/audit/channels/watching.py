"""The base of experiments whose observer watches the victim's encrypted stream.

Their text is steered by a completion prompt, since small models do not follow orders. Both arms are
greedy: different sampling would tell them apart by its cost, and vLLM on CPU accepts no sampled drafts.
"""

from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment

PATTERN_WORDS = 4
PROMPT_WORDS = 24
INTENDED_TEXT = Control(
    "the text came out as intended, at equal token count",
    "The model did not follow the prompt, so this channel cannot be measured with it.",
)


class Watching(Experiment):
    observer = "watcher"
    controls = {"intended": INTENDED_TEXT}

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        return [cls(survey, "completions")]

    async def prepare(self) -> None:
        self.prompt_tokens = PROMPT_WORDS
        self.output_tokens = 2 * self.target.settings.output_tokens

    def continue_words(self, words: list[str]) -> list[TimedCall]:
        prompt = "".join(f" {word}" for word in words)
        return [self.target.call(self.route, prompt, self.output_tokens, stream=True, temperature=0)]

    def is_full_length(self, outcome: Transcript) -> bool:
        return outcome.figures.get("output_tokens", len(outcome.token_times)) == self.output_tokens


def repeated(pattern: list[str]) -> list[str]:
    return pattern * (PROMPT_WORDS // PATTERN_WORDS)


def share_foreseen(prompt: str, text: str) -> float:
    """Returns the share of the words in `text` that have followed the same two words before."""
    words, start = (prompt + text).split(), len(prompt.split())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    foreseen = [triples[i] in triples[:i] for i in range(start - 2, len(triples))]
    return sum(foreseen) / len(foreseen) if foreseen else 0.0
