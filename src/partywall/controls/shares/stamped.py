"""Stamp a request, read the marks in its reply, and turn a mark that ends it into a refusal."""

from abc import ABC, abstractmethod

from partywall.controls.shares.core.messages import FIELD, MARKS_HEADER, Mark, Stamp
from partywall.controls.shares.seal import Seal, read_marks
from partywall.gateway.engine.ticket import Sink
from partywall.gateway.refusal import Refusal, abandoned, unavailable
from partywall.wire.dialect import CONTEXT_EXCEEDED
from partywall.wire.sse import WireError

_MARK_EVENT = b'{"%b":' % FIELD.encode()


class Stamped(Sink, ABC):
    own_events = _MARK_EVENT

    def __init__(self, seal: Seal, stamp: Stamp) -> None:
        self.stamp = stamp
        self.engine_fields = {"vllm_xargs": {FIELD: seal.write_stamp(stamp)}}

    @abstractmethod
    def mark(self, mark: Mark) -> None:
        """`mark` names the step that made what has come since the last mark. Raises a `Refusal` if the reply ends."""

    def read_headers(self, status: int, headers: dict[str, str]) -> None:
        if marks := headers.get(MARKS_HEADER):
            self._read(marks.encode()[1:-1])

    def read_own_event(self, data: bytes) -> None:
        self._read(data[len(_MARK_EVENT) : -1])

    def _read(self, text: bytes) -> None:
        try:
            marks = read_marks(text)
        except ValueError:
            raise WireError("a mark is malformed") from None
        for mark in marks:
            self.mark(mark)


def not_in_force() -> Refusal:
    return unavailable("shares_not_in_force", "the engine cannot give this tenant its share just now")


def too_long(whose: str, did_no_work: bool) -> Refusal:
    message, details = (
        f"the request exceeds the context length of {whose}",
        dict.fromkeys(("code", "reason"), CONTEXT_EXCEEDED),
    )
    return Refusal(400, "engine_rejected", message, details=details, did_no_work=did_no_work)


def share_ended(mark: Mark) -> Refusal:
    if mark.ending == "too_large":
        return too_long(f"this tenant's share ({mark.limit} tokens)", did_no_work=mark.admitted is None)
    if mark.ending == "slow_grammar":
        message = "the request's grammar takes too long for each token; simplify its regex, or its schema's `pattern`"
        return Refusal(400, "engine_rejected", message)
    return abandoned() if mark.ending == "hung_up" else not_in_force()
