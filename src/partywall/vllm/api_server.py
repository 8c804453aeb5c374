"""Carry the scheduler's marks through vLLM's API server, to the gateway.

vLLM merges a request's outputs when its reader falls behind, so its chunks show load. Here only the scheduler says
which to merge. All that a route makes of an output goes out in one write, which that output's mark closes, also where
its parsers make nothing of it. If any of this stops working there are no marks, and the gateway says so.
"""

from collections import deque
from contextvars import ContextVar
from typing import Any

from fastapi import FastAPI
from starlette.middleware import Middleware
from vllm.v1.engine import async_llm
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from partywall.controls.shares.core.messages import FIELD, MARKS_HEADER, WITHHELD
from partywall.vllm import internals

_MARK_EVENT = b'data: {"%b":%%b}\n\n' % FIELD.encode()


class _Response:
    def __init__(self, send: Any) -> None:
        self._send = send
        self._chunks: list[bytes] = []
        self.marks: list[bytes] = []
        """These are the marks of the outputs that the route has read, and that have not gone out."""
        self.is_stream = False

    async def send(self, message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self.is_stream = any(b"text/event-stream" in value for _, value in message["headers"])
            marks = b"" if self.is_stream else b",".join(self.marks)
            message["headers"] = [*message["headers"], (MARKS_HEADER.encode(), b"[%b]" % marks)]
        elif self.is_stream and self.marks and message["type"] == "http.response.body":
            self._chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                await self.flush(more_body=False)
            return
        await self._send(message)

    async def flush(self, more_body: bool = True) -> None:
        body = b"".join([*self._chunks, *(_MARK_EVENT % mark for mark in self.marks)])
        self._chunks, self.marks = [], []
        await self._send({"type": "http.response.body", "body": body, "more_body": more_body})


_response: ContextVar[_Response | None] = ContextVar("response", default=None)


class _Collector(RequestOutputCollector):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mark: str | None = None
        """This mark belongs to the output that is put next."""
        self._withheld: Any = None
        self._backlog: deque[tuple[str, Any]] = deque()

    def put(self, output: Any) -> None:
        mark, self.mark = self.mark, None
        if isinstance(output, Exception):
            super().put(output)
            return
        if self._withheld:
            self._withheld.add(output, aggregate=self.aggregate)
            output, self._withheld = self._withheld, None
        if mark == WITHHELD and not output.finished:
            self._withheld = output
        elif mark and mark != WITHHELD:
            self._backlog.append((mark, output))
            self.ready.set()
        else:
            super().put(output)

    def get_nowait(self) -> Any:
        response = _response.get()
        if response and response.is_stream and response.marks:
            return None  # The route is done with the last output, and `get` sends what it made of that.
        if not self._backlog:
            return super().get_nowait()
        mark, output = self._backlog.popleft()
        if response:
            response.marks.append(mark.encode())
        return output

    async def get(self) -> Any:
        if (response := _response.get()) and response.is_stream and response.marks:
            await response.flush()
        while (output := self.get_nowait()) is None:
            self.ready.clear()
            await self.ready.wait()
        return output


class _SendMarks:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        _response.set(response := _Response(send))
        await self._app(scope, receive, response.send)


def install() -> None:
    internals.check("output processor", OutputProcessor)
    internals.check("output collector", RequestOutputCollector)
    internals.check("async_llm module", async_llm)
    process_outputs, build_middleware_stack = OutputProcessor.process_outputs, FastAPI.build_middleware_stack

    def process_marked_outputs(self: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            mark = output.trace_headers and output.trace_headers.get(FIELD)
            if mark and (state := self.request_states.get(output.request_id)) and state.queue:
                state.queue.mark = mark
        return process_outputs(self, outputs, *args, **kwargs)

    def build_with_marks(self: Any) -> Any:
        # This middleware is innermost, so that no other can read ahead of it.
        self.user_middleware.append(Middleware(_SendMarks))
        return build_middleware_stack(self)

    async_llm.RequestOutputCollector = _Collector
    OutputProcessor.process_outputs = process_marked_outputs
    FastAPI.build_middleware_stack = build_with_marks
