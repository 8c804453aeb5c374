"""Each share's grammars: compiled on its own threads into its own cache, and held to a bound while they run.

A mask is computed on the engine's thread, at a cost that the grammar decides and no fit can foresee.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from partywall.controls.shares.core import constants
from partywall.vllm import internals

T = TypeVar("T")
_POLL_SECONDS = 0.002
_LOWEST_PRIORITY, _MOST_ABANDONED = 19, 4
# Building a compiler holds the interpreter's lock, so many at once would starve the engine's thread.
_building = threading.Lock()
_own = threading.local()


class GrammarTime:
    """Meters the CPU time that one tenant's grammars share, beyond what each grammar gets for each token."""

    def __init__(self) -> None:
        self._seconds, self._at = constants.GRAMMAR_BURST_SECONDS, time.monotonic()
        self.abandoned: set[Future[Any]] = set()
        """These are the tenant's calls that were given up on, and still run."""

    def left(self) -> float:
        earlier, self._at = self._at, time.monotonic()
        earned = constants.GRAMMAR_PART_OF_TIME * (self._at - earlier)
        self._seconds = min(constants.GRAMMAR_BURST_SECONDS, self._seconds + earned)
        return self._seconds

    def spend(self, seconds: float) -> None:
        self._seconds = max(0.0, self._seconds - seconds)


class Compiler:
    """A compiler's threads end, and its cache is freed, once nothing refers to it."""

    def __init__(self, manager: Any, config: Any) -> None:
        self.manager, self._start_compiling = manager, manager.grammar_init
        self._threads = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2), "partywall-grammars")
        self._times: defaultdict[str, GrammarTime] = defaultdict(GrammarTime)
        self._built = self._threads.submit(self._build, config)

    def compile(self, request: Any, sender: str) -> None:
        request.structured_output_request.grammar = self._threads.submit(self._compile, request, self._times[sender])

    def _build(self, config: Any) -> None:
        if not config.model_config.skip_tokenizer_init:
            with _building:
                internals.compile_grammar(self.manager, internals.request_with_a_grammar(config), self._start_compiling)

    def _compile(self, request: Any, common: GrammarTime) -> Any:
        self._built.result()
        grammar = internals.compile_grammar(self.manager, request, self._start_compiling)
        return grammar if isinstance(grammar, Exception) else BoundedGrammar(grammar, common)


class _Runner:
    """A runner is a thread whose CPU time can be read while it works, so that a busy host ends nobody's request."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "partywall-masks")
        self.id, self._clock = self.thread.submit(
            lambda: (threading.get_native_id(), time.pthread_getcpuclockid(threading.get_ident()))
        ).result()

    def seconds(self) -> float:
        return time.clock_gettime(self._clock)


class BoundedGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """A grammar that is too slow allows every token. The scheduler then ends its request, and drops that token."""

    def __init__(self, grammar: Any, common: GrammarTime) -> None:
        self._grammar, self._common, self._own = grammar, common, constants.GRAMMAR_SECONDS_SAVED
        self._row: Any = None
        self.is_too_slow = False

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        # The mask goes into a private row, since an abandoned call must not write into another request's row later.
        self._row = bitmask[:1].clone() if self._row is None else self._row
        self._run(lambda: self._grammar.fill_bitmask(self._row, 0), None)
        bitmask.numpy()[batch_index] = -1 if self.is_too_slow else self._row.numpy()[0]

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._own = min(constants.GRAMMAR_SECONDS_SAVED, self._own + constants.GRAMMAR_SECONDS_PER_TOKEN * len(tokens))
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
        # Calls that were given up on must not pile up.
        self.is_too_slow |= len(self._common.abandoned) >= _MOST_ABANDONED
        if self.is_too_slow:
            return otherwise
        runner = _own.runner = vars(_own).get("runner") or _Runner()
        began, allowed = runner.seconds(), self._own + self._common.left()
        result: Future[T] = runner.thread.submit(call)
        while True:
            try:
                value = result.result(_POLL_SECONDS)
            except TimeoutError:
                if runner.seconds() - began > allowed:
                    break
            else:
                self.is_too_slow = self._spend(runner.seconds() - began) > allowed
                return value
        # No call can be interrupted. It finishes on a thread that nothing waits for.
        os.setpriority(os.PRIO_PROCESS, runner.id, _LOWEST_PRIORITY)
        self._spend(allowed)
        self._common.abandoned.add(result)
        result.add_done_callback(self._common.abandoned.discard)
        self.is_too_slow, _own.runner = True, None
        return otherwise

    def _spend(self, seconds: float) -> float:
        self._common.spend(max(0.0, seconds - self._own))
        self._own = max(0.0, self._own - seconds)
        return seconds
