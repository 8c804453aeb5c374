"""Join the shares' parts of a step into one batch. A field that is not known here stops the engine."""

import dataclasses
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy
from vllm.v1.core.sched.output import CachedRequestData, GrammarOutput, SchedulerOutput

from partywall.vllm.settings import CannotIsolate

Join = Callable[[list[Any]], Any]


def _lists(values: list[Any]) -> Any:
    return list(chain.from_iterable(values))


def _sets(values: list[Any]) -> Any:
    return set().union(*values)


def _dicts(values: list[Any]) -> Any:
    return {key: item for value in values for key, item in value.items()}


def _unused(values: list[Any]) -> Any:
    raise CannotIsolate("a share's step uses a connector, an encoder or a profiler")


def _each(names: str, join: Join) -> dict[str, Join]:
    return dict.fromkeys(names.split(), join)


# Each is given the values that are set. Where there are none, the first part's stands.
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
        "total_num_scheduled_tokens": sum,
        **_each("num_spec_tokens_to_schedule encoder_cache_epoch", max),
        # Shares have no block in common, and the drafter runs for those that may use it.
        "num_common_prefix_blocks": lambda values: [0] * len(values[0]),
        "skip_drafts": lambda values: False,
        # Only logged.
        **_each("iteration_details scheduled_encoder_input_stats", lambda values: values[0]),
        **_each("scheduled_encoder_inputs free_encoder_mm_hashes encoder_input_updates encoder_cache_events", _unused),
        **_each("kv_connector_metadata kv_connector_block_state has_sync_kv_loads has_pending_kv_transfers", _unused),
        **_each("aux_output_connector_metadata ec_connector_metadata ec_manager_metadata", _unused),
    },
    GrammarOutput: {
        **_each("structured_output_request_ids num_acceptable_drafts", _lists),
        "grammar_bitmask": numpy.concatenate,
    },
}
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _JOINS}


def refuse_unknown_fields() -> None:
    for kind, names in _FIELDS.items():
        if unknown := sorted(set(names) - _JOINS[kind].keys()):
            raise CannotIsolate(
                f"this vLLM's {kind.__name__} has fields that Partywall cannot join ({', '.join(unknown)}); "
                "docs/shares.md lists the versions that it runs in"
            )


def join(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    kind, fields = type(parts[0]), {}
    for name in _FIELDS[kind]:
        values = [getattr(part, name) for part in parts]
        present = values if name == "grammar_bitmask" else [value for value in values if value]
        fields[name] = _JOINS[kind][name](present) if present else values[0]
    return kind(**fields)
