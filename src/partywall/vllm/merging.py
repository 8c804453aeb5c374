"""Join the shares' parts of a step, and of its outputs. With a field that is not known here, no step is joined."""

import dataclasses
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy
from vllm.v1.core.sched.output import CachedRequestData, GrammarOutput, SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs

from partywall.vllm import internals
from partywall.vllm.settings import CannotIsolate

Join = Callable[[list[Any]], Any]


def _lists(values: list[Any]) -> Any:
    return list(chain.from_iterable(values))


def _sets(values: list[Any]) -> Any:
    return set().union(*values)


def _dicts(values: list[Any]) -> Any:
    whole: dict[Any, Any] = {}
    for value in values:
        whole |= value
    return whole


def _dicts_by_group(values: list[Any]) -> Any:
    groups = dict.fromkeys(chain.from_iterable(values))
    return {group: _dicts([value[group] for value in values if group in value]) for group in groups}


def _unused(values: list[Any]) -> Any:
    raise CannotIsolate("a share's step uses a connector or a profiler")


def _each(names: str, join: Join) -> dict[str, Join]:
    return dict.fromkeys(names.split(), join)


# Each join gets the parts' values that are set. If none is set, the first part's value is kept.
_JOINS: dict[type, dict[str, Join]] = {
    CachedRequestData: {
        **_each("req_ids new_token_ids new_block_ids num_computed_tokens num_output_tokens", _lists),
        "resumed_req_ids": _sets,
        "all_token_ids": _dicts,
    },
    SchedulerOutput: {
        **_each("scheduled_new_reqs new_block_ids_to_zero kv_cache_block_copies", _lists),
        **_each("num_scheduled_tokens scheduled_spec_decode_tokens num_invalid_spec_tokens", _dicts),
        **_each("finished_req_ids preempted_req_ids", _sets),
        **_each("has_structured_output_requests has_structured_output_spec_decode", any),
        "pending_structured_output_tokens": any,
        "scheduled_cached_reqs": lambda values: join(values),
        "mamba_prefill_checkpoints": _dicts_by_group,
        "total_num_scheduled_tokens": sum,
        **_each("num_spec_tokens_to_schedule encoder_cache_epoch", max),
        # Shares have no block in common, and the drafter runs for those that may use it.
        "num_common_prefix_blocks": lambda values: [0] * len(values[0]),
        "skip_drafts": lambda values: False,
        # These fields are only logged.
        **_each("iteration_details scheduled_encoder_input_stats", lambda values: values[0]),
        **_each("scheduled_encoder_inputs encoder_input_updates", _dicts),
        "free_encoder_mm_hashes": _lists,
        "encoder_cache_events": _unused,
        **_each("kv_connector_metadata kv_connector_block_state has_sync_kv_loads has_pending_kv_transfers", _unused),
        **_each("aux_output_connector_metadata ec_connector_metadata ec_manager_metadata", _unused),
        **_each("kv_checksum_scheduled kv_checksums_to_send", _unused),
    },
    GrammarOutput: {
        **_each("structured_output_request_ids num_acceptable_drafts", _lists),
        "grammar_bitmask": numpy.concatenate,
    },
}
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _JOINS}
_READERS = {kind: attrgetter(*names) for kind, names in _FIELDS.items()}
_OUTPUT_FIELDS = {
    *("outputs", "finished_requests", "packed_logprobs"),
    # The scheduler adds these up.
    "scheduler_stats",
    # The engine sets these after the scheduler has run.
    *("engine_index", "timestamp", "utility_output", "wave_complete", "start_wave", "weight_version"),
}


def unknown_fields(kinds: Iterable[type] = _JOINS) -> list[str]:
    return sorted(name for kind in kinds for name in _FIELDS[kind] if name not in _JOINS[kind])


def refuse_unknown_outputs() -> None:
    """Refuse a vLLM with unknown output fields, since the shares' outputs are joined even when their passes are not."""
    internals.check("outputs", EngineCoreOutputs())
    if names := sorted(set(EngineCoreOutputs.__struct_fields__) - _OUTPUT_FIELDS):
        raise CannotIsolate(
            f"this vLLM's outputs have fields that Partywall cannot join ({', '.join(names)}); "
            "docs/shares.md lists the versions that it runs in"
        )


def join(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    kind, fields = type(parts[0]), {}
    for name, values in zip(_FIELDS[kind], zip(*map(_READERS[kind], parts), strict=True), strict=True):
        present = list(values if name == "grammar_bitmask" else filter(None, values))
        fields[name] = _JOINS[kind][name](present) if present else values[0]
    return kind(**fields)


def join_outputs(parts: list[Any]) -> Any:
    whole = EngineCoreOutputs(outputs=_lists([part.outputs for part in parts]))
    whole.finished_requests = _sets([part.finished_requests or () for part in parts]) or None
    if internals.HAS_PACKED_LOGPROBS and any(part.packed_logprobs for part in parts):
        whole.packed_logprobs = _join_logprobs(parts)
    return whole


def _join_logprobs(parts: list[Any]) -> Any:
    """An output finds its rows by its place in the list, so a wrong offset would give it another request's."""
    batches, first_rows, rows = [], [], 0
    for part in parts:
        if batch := part.packed_logprobs:
            batches.append(batch)
            first_rows += [rows + first for first in batch.cu_num_generated_tokens]
            rows += len(batch.logprobs)
        else:
            first_rows += [rows] * len(part.outputs)
    arrays = {
        name: numpy.concatenate([getattr(batch, name) for batch in batches])
        for name in ("logprob_token_ids", "logprobs", "sampled_token_ranks")
    }
    return type(batches[0])(**arrays, cu_num_generated_tokens=first_rows)
