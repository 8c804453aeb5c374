"""Join the segments of a reply that outlasts its turn.

Each segment asks only for the tokens that fit, so the engine stops by itself and is known to have stopped.
The next segment's prompt ends with exactly the text that the client has, so nothing is lost or repeated.
"""

import dataclasses
from typing import cast

from msgspec.structs import replace

from partywall.controls.partition.core.salts import single_use_salt
from partywall.controls.windows.gate import WindowGate
from partywall.controls.windows.turn import TurnSlot
from partywall.gateway.engine.canary import Canary, Sender
from partywall.gateway.engine.ticket import Add, Answer, Progress, Sink, Ticket
from partywall.gateway.refusal import Refusal
from partywall.wire.choices import ChoicesDialect
from partywall.wire.dialect import Usage
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json

_QUESTION, _BEGINNING = Canary("Canary: count.", 0), "one two three"
# Any other field might remember what came before a segment, as `stop` and the penalties do, and so change the reply.
_STATELESS = set(
    """model messages prompt max_tokens stream stream_options temperature top_p top_k min_p typical_p seed logit_bias
    repetition_penalty repeat_penalty ignore_eos stop_token_ids reasoning_effort verbosity chat_template_kwargs
    response_format tool_choice parallel_tool_calls n""".split()
)


def is_plain_text(request: Json) -> bool:
    """Returns whether the text so far is all the state that a generation has."""
    messages = request.get("messages")
    if messages and messages[-1].get("role") == "assistant":
        return False
    changes_the_template = request.get("add_generation_prompt") is False
    return not changes_the_template and not any(value for name, value in request.items() if name not in _STATELESS)


async def continues_chat(sender: Sender) -> bool:
    """Returns whether the engine continues an assistant's text. A new reply would add the template's tokens too."""
    request = sender.request(_QUESTION.text)
    both = request, CHAT.continued(request, _BEGINNING) | sender.engine.adapter.resumes["chat"]
    try:
        before, after = [(await sender.send(_QUESTION, single_use_salt(), request=each)).usage for each in both]
    except Refusal as refusal:
        if refusal.status >= 500:
            raise
        return False
    return bool(before and after and 0 < after.prompt - before.prompt <= len(_BEGINNING.split()))


async def fetch_in_segments(
    gate: WindowGate, ticket: Ticket, sink: Sink, add: Add | None, progress: Progress
) -> Answer:
    assert add
    continuation = Continuation(ticket, add)
    while not continuation.finished:
        # With one seed, every segment would repeat the draws of the first.
        slot, done = TurnSlot(replace(ticket, seed=ticket.seed ^ continuation.done), gate), continuation.done
        try:
            segment = await slot.enter(done, progress)
            answer = await slot.call(continuation.request(segment.tokens), Sink(), continuation.add, progress)
        except Refusal as refusal:
            if not done:
                raise
            if refusal.code != "engine_rejected":
                raise dataclasses.replace(refusal, did_no_work=False) from None
            break  # The engine will not continue from here, as when its context is full.
        continuation.end_segment(answer.usage)
    return Answer(b"", continuation.close())


class Continuation:
    def __init__(self, ticket: Ticket, add: Add) -> None:
        self._ticket, self._forward = ticket, add
        self._dialect = cast(ChoicesDialect, ticket.dialect)
        self._text: list[str] = []
        self._resent = ""
        self._asked = self._prompt_tokens = 0
        self._ending: Json | None = None
        self._only_text = True
        self.done = 0
        self.finished = False

    def request(self, tokens: int) -> Json:
        ticket, text = self._ticket, "".join(self._text)
        self._asked, request = tokens, ticket.request | {"max_tokens": tokens}
        if self._dialect.name == "chat" and ticket.engine.adapter.trims_continued_chat:
            # Chat templates trim the end, so the model writes that white space again.
            text, self._resent = text.rstrip(), text[len(text.rstrip()) :]
        if not text:
            return request
        return self._dialect.continued(request, text) | ticket.engine.adapter.resumes[self._dialect.name]

    def add(self, event: Json) -> None:
        cut_short = any(choice.get("finish_reason") == "length" for choice in event["choices"])
        for piece in self._dialect.split(event):
            if piece.event is None:
                self._add_text(piece.channel, piece.text, cut_short)
            elif any(choice.get("finish_reason") for choice in piece.event["choices"]):
                self._ending = piece.event
            elif piece.event["choices"] and not self.done:
                self._forward(piece.event)

    def _add_text(self, channel: object, text: str, cut_short: bool) -> None:
        if channel != (0, "content"):
            self._only_text = False  # Reasoning cannot be put back into a prompt.
        else:
            if cut_short and self.done + self._asked < self._ticket.demand.tokens:
                text = text.rstrip("\ufffd")  # The next segment writes this partial character whole.
            while text and self._resent:
                text, self._resent = (text[1:], self._resent[1:]) if text[0] == self._resent[0] else (text, "")
            self._text.append(text)
        if text:
            self._forward(self._dialect.text_event(channel, text, self._ticket.heading))

    def end_segment(self, usage: Usage | None) -> None:
        usage = usage or Usage(0, self._asked, None)
        self._prompt_tokens = self._prompt_tokens or usage.prompt
        self.done += usage.output
        out_of_turn = self._ending and self._ending["choices"][0]["finish_reason"] == "length"
        more = (
            out_of_turn and self._only_text and usage.output >= self._asked and self.done < self._ticket.demand.tokens
        )
        self.finished = not more

    def close(self) -> Usage:
        ticket = self._ticket
        if self._ending:
            self._forward(self._ending)
        if ticket.wants_usage or not ticket.streamed:
            usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self.done}
            usage["total_tokens"] = self._prompt_tokens + self.done
            self._forward(self._dialect.headed({"usage": usage}, ticket.heading, self._dialect.event_object))
        return Usage(self._prompt_tokens, self.done, None)
