"""Carry the scheduler's marks through vLLM's API server, to the gateway.

vLLM merges a request's outputs when its reader falls behind, so its chunks show load. Here they are never merged,
and the marks of the outputs that a response has read go out ahead of its next chunk. That holds for every route,
whatever its parsers make of the text. If any of this stops working there are no marks, and the gateway says so.
"""

from collections import deque
from contextvars import ContextVar
from typing import Any

from fastapi import FastAPI
from starlette.middleware import Middleware
from vllm.v1.engine import async_llm
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from partywall.controls.shares.core.messages import FIELD, MARKS_HEADER
from partywall.vllm import internals

_unsent_marks: ContextVar[list[str]] = ContextVar("unsent_marks")


class _Collector(RequestOutputCollector):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._marks: list[str] = []
        self._backlog: deque[tuple[list[str], Any]] = deque()

    def note(self, mark: str) -> None:
        # A plain reply has one output for all its ticks, and only the first and the last mark matter.
        self._marks[1:] = [mark]

    def put(self, output: Any) -> None:
        if self._marks and not isinstance(output, Exception):
            self._backlog.append((self._marks, output))
            self._marks = []
            self.ready.set()
        else:
            super().put(output)

    def get_nowait(self) -> Any:
        if not self._backlog:
            return super().get_nowait()
        marks, output = self._backlog.popleft()
        _unsent_marks.get([]).extend(marks)
        return output

    async def get(self) -> Any:
        while (output := self.get_nowait()) is None:
            self.ready.clear()
            await self.ready.wait()
        return output


class _SendMarks:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        marks: list[str] = []

        async def send_with_marks(message: dict[str, Any]) -> None:
            if marks and message["type"] == "http.response.start":
                header = MARKS_HEADER.encode(), f"[{','.join(marks)}]".encode()
                message["headers"] = [*message["headers"], header]
            elif marks and message["type"] == "http.response.body":
                events = "".join(f'data: {{"{FIELD}":{mark}}}\n\n' for mark in marks)
                message["body"] = events.encode() + message.get("body", b"")
            marks.clear()
            await send(message)

        _unsent_marks.set(marks)
        await self._app(scope, receive, send_with_marks)


def install() -> None:
    internals.check("output processor", OutputProcessor)
    internals.check("output collector", RequestOutputCollector)
    internals.check("async_llm module", async_llm)
    process_outputs, build_middleware_stack = OutputProcessor.process_outputs, FastAPI.build_middleware_stack

    def process_marked_outputs(self: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            mark = output.trace_headers and output.trace_headers.get(FIELD)
            if mark and (state := self.request_states.get(output.request_id)) and state.queue:
                state.queue.note(mark)
        return process_outputs(self, outputs, *args, **kwargs)

    def build_with_marks(self: Any) -> Any:
        # Innermost, so that no other middleware can read ahead of it.
        self.user_middleware.append(Middleware(_SendMarks))
        return build_middleware_stack(self)

    async_llm.RequestOutputCollector = _Collector
    OutputProcessor.process_outputs = process_marked_outputs
    FastAPI.build_middleware_stack = build_with_marks
