"""Add up the shares' statistics as one engine's, so that vLLM's own metrics stay right."""

from typing import Any

from partywall.vllm.internals import CACHE_COUNTS, SCHEDULER_COUNTS


def add_up(statistics: list[Any], request_counts: tuple[int, int], kv_cache_usage: float) -> Any:
    whole, *others = statistics
    for other in others:
        _add(whole.prefix_cache_stats, other.prefix_cache_stats, CACHE_COUNTS)
        _add(whole, other, SCHEDULER_COUNTS)
        whole.spec_decoding_stats = whole.spec_decoding_stats or other.spec_decoding_stats
    whole.num_running_reqs, whole.num_waiting_reqs = request_counts
    whole.num_skipped_waiting_reqs, whole.kv_cache_usage = 0, kv_cache_usage
    return whole


def _add(whole: Any, other: Any, names: list[str]) -> None:
    for name in names:
        setattr(whole, name, getattr(whole, name) + getattr(other, name))
