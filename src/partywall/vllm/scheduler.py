"""The scheduler that vLLM is given. It runs one stock scheduler for each share, and hands vLLM their passes in turn.

Invariant: a step is planned all at once, and its outputs are taken all at once, after its last pass. So what a share's
scheduler knows when it plans does not depend on how many passes the other shares have.
"""

import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import DraftTokenIds

from partywall.controls.shares.core.controller import Controller
from partywall.controls.shares.core.credit import Grant
from partywall.controls.shares.core.dispatch import Dispatcher, Step
from partywall.controls.shares.core.marking import Entry
from partywall.controls.shares.core.messages import FIELD, WITHHELD, Mark, Stamp, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.seal import write_mark
from partywall.vllm import internals, settings
from partywall.vllm.control_port import ControlPort
from partywall.vllm.engine import StockEngine
from partywall.vllm.grammars import BoundedGrammar
from partywall.vllm.merging import join, join_outputs, refuse_unknown_outputs
from partywall.vllm.passes import Pass, passes_of
from partywall.vllm.refusals import refuse_what_is_shared
from partywall.vllm.share import StockShare
from partywall.vllm.statistics import add_up


class Clock:
    """This clock gives the time of day as the gateway keeps it, and never jumps."""

    def __init__(self) -> None:
        self._epoch = time.time() - time.monotonic()

    def now(self) -> int:
        return microseconds(self._epoch + time.monotonic())

    def sleep_until(self, moment: int) -> None:
        while (left := moment - self.now()) > 0:
            time.sleep(left / 1e6)


@dataclass
class _Step:
    """With asynchronous scheduling, the next step is planned before the output of this one's last pass is in."""

    passes: list[Pass]
    step: Step[Any]
    stopped: list[Entry[Any]]
    """These requests reached a stop string in the step before."""
    began: int


class Scheduler:
    """Implements vLLM's `SchedulerInterface`."""

    connector = ec_connector = None

    def __init__(self, clock: Clock | None = None, **arguments: Any) -> None:
        config = arguments["vllm_config"]
        refuse_what_is_shared(config, arguments["kv_cache_config"])
        internals.check_methods(type(self))
        refuse_unknown_outputs()
        self._clock, self._seal = clock or Clock(), settings.seal()
        internals.request_with_a_grammar(config)
        self._engine = StockEngine(arguments)
        self._dispatcher = Dispatcher[Any](self._engine, secrets.token_hex(8), config.max_concurrent_batches > 1)
        self._controller = Controller(self._dispatcher, self._engine.tokens_in)
        self._passes: dict[int, tuple[_Step, Pass]] = {}
        """This holds the passes whose output has not come yet, by the id of their batch."""
        self._waiting_passes: deque[Pass] = deque()
        self._drafts: list[Any] = []
        self._stopped: list[Entry[Any]] = []
        self._stop_finders = WeakKeyDictionary[Entry[Any], Any]()
        self._free_since = 0
        self.pause_state = PauseState.UNPAUSED
        self.kv_cache_manager = self._engine.shares[POOL].stock.kv_cache_manager
        # vLLM starts a request's grammar before the scheduler sees the request.
        arguments["structured_output_manager"].grammar_init = self._compile_grammar
        address = settings.control_address(config.parallel_config.data_parallel_index)
        self._port = ControlPort(address, lambda message: self._seal.answer(self._controller, message, self._clock.now))

    def add_request(self, request: Any) -> None:
        if request.request_id in self._dispatcher.entries:
            raise settings.CannotIsolate("Partywall's shares cannot isolate a request whose input is streamed")
        if stamp := self._stamp_of(request):
            request.arrival_time = stamp.not_before / 1e6  # The `priority` policy sorts by it.
        for image in request.mm_features:
            # The worker keeps all shares' encoded images in one table. No share may find or free another's there.
            owned = stamp and stamp.share, request.cache_salt, image.identifier
            image.identifier = sha256(repr(owned).encode()).hexdigest()
        self._controller.carry_out_orders()
        self._dispatcher.add(request.request_id, request, stamp, self._clock.now(), request.use_structured_output)
        if request.sampling_params.stop and (tokenizer := self._engine.tokenizer):
            self._stop_finders[self._dispatcher.entries[request.request_id]] = internals.stop_finder(tokenizer, request)

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: Any) -> list[Any]:
        dispatcher = self._dispatcher
        if request_ids is not None:
            for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
                dispatcher.abort(request_id)
            return []
        # The engine is pausing or stopping, which every tenant sees.
        entries = list(dispatcher.entries.values())
        for entry in entries:
            self._engine.shares[POOL if entry.admitted is None else entry.share].remove(entry.request)
            dispatcher.forget(entry.id)
        return [entry.request for entry in entries]

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not self._waiting_passes:
            self._plan_step()
        return self._waiting_passes.popleft().batch

    def _plan_step(self) -> None:
        clock, dispatcher = self._clock, self._dispatcher
        self._hand_out_drafts()
        start = dispatcher.next_time(clock.now())
        has_to_wait = start > clock.now() + 1
        clock.sleep_until(start)
        began = clock.now() if has_to_wait or not self._free_since else self._free_since
        self._controller.carry_out_orders()
        step = dispatcher.step(start)
        parts = []
        for share in self._all_shares():
            if share.output is None and (share.stock.has_finished_requests() or share in self._engine.retired):
                share.schedule(Grant(0, 0))
            if share.output is not None:
                parts.append((share, share.output))
                share.output = None
        self._engine.retired = []
        planned = _Step(passes_of(parts, step.is_joined, self._engine.drafts), step, self._stopped, began)
        self._passes |= {id(each.batch): (planned, each) for each in planned.passes}
        self._waiting_passes += planned.passes
        self._stopped = []

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        parts = self._passes[id(scheduler_output)][1].parts
        masks = [mask for share, part in parts if (mask := share.stock.get_grammar_bitmask(part))]
        for mask in masks:
            for request_id in mask.structured_output_request_ids:
                entry = self._dispatcher.entries[request_id]
                grammar = entry.request.structured_output_request.grammar
                if isinstance(grammar, BoundedGrammar) and grammar.is_too_slow:
                    self._dispatcher.end(entry, "slow_grammar", late=True)
        return join(masks) if masks else None

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, Any]:
        step, finished = self._passes.pop(id(scheduler_output))
        finished.output = model_runner_output
        return self._finish_step(step) if finished is step.passes[-1] else {}

    def _finish_step(self, step: _Step) -> dict[int, Any]:
        now = self._clock.now()
        parts: dict[int, list[Any]] = defaultdict(list)
        statistics, outputs = [], []
        made: list[tuple[Entry[Any], bool]] = []
        for share, part, output in [(*part, each.output) for each in step.passes for part in each.parts]:
            for client, own in share.stock.update_from_output(part, output).items():
                outputs += own.outputs
                made += map(self._take, own.outputs)
                parts[client].append(own)
                if own.scheduler_stats:
                    statistics.append(own.scheduler_stats)
        entries = [entry for entry, _ in made] + [entry for entry, _, _ in step.step.ended]
        # If the API server did not find a stop string too, its request ends here.
        for entry in (*entries[len(made) :], *step.stopped):
            outputs.append(output := EngineCoreOutput(entry.id, [], finish_reason=FinishReason.ABORT))
            parts[entry.request.client_index].append(EngineCoreOutputs(outputs=[output]))
        for output, entry, mark in zip(outputs, entries, self._dispatcher.finish(now, made), strict=False):
            _put_mark(output, entry, mark, now)
        by_client = {client: join_outputs(own) for client, own in parts.items()}
        if statistics:
            whole = add_up(statistics, self.get_request_counts(), self.get_kv_cache_usage())
            next(iter(by_client.values())).scheduler_stats = whole
        self._controller.record(step.step, max(step.began, self._free_since), now)
        self._free_since = now if self._dispatcher.entries else 0
        return by_client

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        self._drafts.append(draft_token_ids)

    def _hand_out_drafts(self) -> None:
        """Drafts come after each pass, and follow tokens that a share takes only at the end of the step."""
        for share in self._engine.shares.values():
            for drafts in self._drafts if share.speculates and share.stock.requests else ():
                share.stock.update_draft_token_ids(_own_drafts(share, drafts))
        self._drafts = []

    def update_draft_token_ids_in_output(self, draft_token_ids: Any, scheduler_output: Any) -> None:
        for share, part in self._passes[id(scheduler_output)][1].parts:
            share.stock.update_draft_token_ids_in_output(_own_drafts(share, draft_token_ids), part)
            scheduler_output.scheduled_spec_decode_tokens.update(part.scheduled_spec_decode_tokens)

    def has_request(self, request_id: str) -> bool:
        return request_id in self._dispatcher.entries

    def get_num_unfinished_requests(self) -> int:
        if self.pause_state == PauseState.UNPAUSED:
            return len(self._dispatcher.entries)
        return sum(share.stock.get_num_unfinished_requests() for share in self._engine.shares.values())

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def has_finished_requests(self) -> bool:
        return any(share.stock.has_finished_requests() for share in self._all_shares())

    def has_requests(self) -> bool:
        return bool(self._waiting_passes) or self.has_unfinished_requests() or self.has_finished_requests()

    should_schedule = has_requests

    def get_request_counts(self) -> tuple[int, int]:
        running = sum(len(share.stock.running) for share in self._engine.shares.values())
        return running, len(self._dispatcher.entries) - running

    def get_kv_cache_usage(self) -> float:
        return sum(share.blocks_in_use for share in self._engine.shares.values()) / self._engine.whole.blocks

    def make_stats(self) -> Any:
        statistics = [each for share in self._engine.shares.values() if (each := share.stock.make_stats())]
        return add_up(statistics, self.get_request_counts(), self.get_kv_cache_usage()) if statistics else None

    def set_pause_state(self, pause_state: Any) -> None:
        self.pause_state = pause_state
        for share in self._engine.shares.values():
            share.stock.set_pause_state(pause_state)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        if self.get_kv_cache_usage() and not reset_running_requests:
            return False
        for share in self._engine.shares.values():
            share.empty_cache()
        return True

    def reset_encoder_cache(self) -> None:
        for share in self._engine.shares.values():
            share.stock.reset_encoder_cache()

    def get_kv_connector(self) -> None:
        """Connectors and KV events are refused."""

    get_ec_connector = get_kv_event_publisher_config = get_kv_connector

    def collect_dp_state(self) -> None:
        """Ranks that step together are refused, so there is nothing to tell the others."""

    def update_dp_state(self, scheduler_states: list[list[float]], all_idle: bool) -> None:
        """Ranks that step together are refused, so there is nothing to learn from the others."""

    def shutdown(self) -> None:
        self._port.close()
        for share in self._engine.shares.values():
            share.stock.shutdown()

    def _all_shares(self) -> list[StockShare]:
        return [*self._engine.shares.values(), *self._engine.retired]

    def _stamp_of(self, request: Any) -> Stamp | None:
        text = (request.sampling_params.extra_args or {}).get(FIELD)
        return self._seal.read_stamp(text) if text else None

    def _compile_grammar(self, request: Any) -> None:
        stamp = self._stamp_of(request)
        self._engine.compiler(stamp.share if stamp else POOL).compile(request, stamp.sender if stamp else "")

    def _take(self, output: Any) -> tuple[Entry[Any], bool]:
        """Returns the request of an output, and whether this output is its last."""
        entry = self._dispatcher.entries[output.request_id]
        if self._stop_finders and self._reaches_stop_string(entry, output):
            self._engine.shares[entry.share].remove(entry.request)
            self._stopped.append(entry)
        if output.prefill_stats and entry.cached is None:
            entry.cached = output.prefill_stats.num_cached_tokens
        return entry, entry.request.is_finished()

    def _reaches_stop_string(self, entry: Entry[Any], output: Any) -> bool:
        """The API server finds the same stop string, but its abort would come after a delay that depends on load."""
        finder = None if output.finished else self._stop_finders.get(entry)
        return bool(finder and finder.update(output.new_token_ids, False))


def _put_mark(output: Any, entry: Entry[Any], mark: Mark | None, now: int) -> None:
    """Put the mark in `trace_headers`, the only field of an output that can carry it to the API server."""
    if not (entry.stamp or entry.has_mark) and FIELD in (entry.request.sampling_params.extra_args or ()):
        # Its stamp was not accepted, and its gateway must be told.
        mark, entry.has_mark = Mark(now, scheduler=""), True
    if mark or entry.is_withheld:
        output.trace_headers = {**(output.trace_headers or {}), FIELD: write_mark(mark) if mark else WITHHELD}


def _own_drafts(share: StockShare, drafts: Any) -> Any:
    pairs = zip(drafts.req_ids, drafts.draft_token_ids, strict=False)
    own = {request_id: tokens for request_id, tokens in pairs if request_id in share.stock.requests}
    return DraftTokenIds(list(own), list(own.values()))
