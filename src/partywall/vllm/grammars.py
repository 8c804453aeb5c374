"""Each share's grammars: compiled on its own threads into its own cache, and held to a bound while they run.

A mask is computed on the engine's thread, at a cost that the grammar decides and no fit can foresee.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from partywall.controls.shares.core.table import GRAMMAR_BURST_SECONDS, GRAMMAR_SECONDS_PER_TOKEN
from partywall.vllm import internals

T = TypeVar("T")
_POLL_SECONDS = 0.002
_LOWEST_PRIORITY = 19
# Building a compiler holds the interpreter's lock, so many at once would starve the engine's thread.
_building = threading.Lock()
_own = threading.local()


class Compiler:
    """Its threads end, and its cache is freed, once nothing refers to it."""

    def __init__(self, manager: Any, config: Any) -> None:
        self.manager, self._start_compiling = manager, manager.grammar_init
        self._threads = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2), "partywall-grammars")
        self._abandoned: set[Future[Any]] = set()
        self._built = self._threads.submit(self._build, config)

    def compile(self, request: Any) -> None:
        request.structured_output_request.grammar = self._threads.submit(self._compile, request)

    def _build(self, config: Any) -> None:
        if not config.model_config.skip_tokenizer_init:
            with _building:
                internals.compile_grammar(self.manager, internals.request_with_a_grammar(config), self._start_compiling)

    def _compile(self, request: Any) -> Any:
        self._built.result()
        # A share takes no new grammar while calls that were given up on still run, so they cannot pile up.
        wait(list(self._abandoned))
        grammar = internals.compile_grammar(self.manager, request, self._start_compiling)
        return grammar if isinstance(grammar, Exception) else BoundedGrammar(grammar, self._abandoned)


class _Runner:
    """A thread whose CPU time can be read while it works. A busy host then ends nobody's request."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "partywall-masks")
        self.id, self._clock = self.thread.submit(
            lambda: (threading.get_native_id(), time.pthread_getcpuclockid(threading.get_ident()))
        ).result()

    def seconds(self) -> float:
        return time.clock_gettime(self._clock)


class BoundedGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """Once it is too slow it allows every token. The scheduler then ends its request, and drops that token."""

    def __init__(self, grammar: Any, abandoned: set[Future[Any]]) -> None:
        self._grammar, self._abandoned, self._credit = grammar, abandoned, GRAMMAR_BURST_SECONDS
        self._row: Any = None
        self.is_too_slow = False

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        # Into a row of its own: a call that was given up on must not write into another request's later.
        self._row = bitmask[:1].clone() if self._row is None else self._row
        self._run(lambda: self._grammar.fill_bitmask(self._row, 0), None)
        bitmask.numpy()[batch_index] = -1 if self.is_too_slow else self._row.numpy()[0]

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._credit = min(GRAMMAR_BURST_SECONDS, self._credit + GRAMMAR_SECONDS_PER_TOKEN * len(tokens))
        return self._run(lambda: bool(self._grammar.accept_tokens(request_id, tokens)), True)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return self._run(lambda: list(self._grammar.validate_tokens(tokens)), tokens)

    def rollback(self, num_tokens: int) -> None:
        self._run(lambda: self._grammar.rollback(num_tokens), None)

    def reset(self) -> None:
        self._run(self._grammar.reset, None)

    def is_terminated(self) -> bool:
        return not self.is_too_slow and bool(self._grammar.is_terminated())

    def _run(self, call: Callable[[], T], otherwise: T) -> T:
        if self.is_too_slow:
            return otherwise
        runner = _own.runner = vars(_own).get("runner") or _Runner()
        began = runner.seconds()
        result: Future[T] = runner.thread.submit(call)
        while True:
            try:
                value = result.result(_POLL_SECONDS)
            except TimeoutError:
                if runner.seconds() - began > self._credit:
                    break
            else:
                self._credit -= runner.seconds() - began
                self.is_too_slow = self._credit < 0
                return value
        # No call can be interrupted. It finishes on a thread that nothing waits for.
        os.setpriority(os.PRIO_PROCESS, runner.id, _LOWEST_PRIORITY)
        self._abandoned.add(result)
        result.add_done_callback(self._abandoned.discard)
        self.is_too_slow, _own.runner = True, None
        return otherwise
