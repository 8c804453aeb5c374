"""Turn what one party saw into named numbers. Nothing here ever sees a secret."""

import re
import zlib
from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise
from statistics import fmean

from partywall.audit.target.caller import FIGURES, Transcript
from partywall.audit.trial.fields import Counters

Observation = dict[str, float | None]

_BURST_SECONDS = 0.001
_ROUTINE_HEADERS = {
    "date",
    "server",
    "content-type",
    "connection",
    "keep-alive",
    "transfer-encoding",
    "cache-control",
}
_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,9})?", re.ASCII)
_DURATION = re.compile(r"(_ms|-ms|-time|-timing:\d)$")
_SECRET_HEADERS = {"set-cookie", "authorization", "x-api-key"}
_FIELDS = {*FIGURES, "status", "header_names", "id_step", "reply_age", "reply_digest"}
_MOST_STEADY_VALUES = 3


def kind_of(name: str) -> str:
    """Classify an observable, so that a report can say whether the clock, a field or something else leaks."""
    if name.partition(" #")[0] in _FIELDS or name.startswith(("header:", "field:")):
        return "field"
    if name.startswith("text_"):
        return "text"
    if name.startswith("order_"):
        return "order"
    return "size" if name.startswith("write_bytes") else "clock"


def _spread(prefix: str, values: list[float]) -> Observation:
    names = [f"{prefix}_{name}" for name in ("mean", "low", "median", "high", "max")]
    if not values:
        return dict.fromkeys(names)
    ordered = sorted(values)
    quantiles = [ordered[int(share * (len(ordered) - 1))] for share in (0.15, 0.5, 0.85, 1)]
    return dict(zip(names, [fmean(values), *quantiles], strict=True))


def _rhythm(times: list[float]) -> Observation:
    gaps = [later - earlier for earlier, later in pairwise(times)]
    bursts = sum(gap < _BURST_SECONDS for gap in gaps)
    return _spread("gap", gaps) | {"gap_count": len(gaps), "bursts": bursts}


def _when_served(outcome: Transcript, observation: Observation) -> Observation:
    """An error is an outcome, never a latency sample."""
    return (observation if outcome.served else dict.fromkeys(observation)) | {
        "status": outcome.status * (1 if outcome.served else -1)
    }


def decoding(outcome: Transcript) -> Observation:
    return _when_served(outcome, _rhythm(outcome.token_times))


def _later_writes(outcome: Transcript) -> list[tuple[float, int]]:
    first_token = outcome.token_times[0] if outcome.token_times else outcome.ended
    return [write for write in outcome.writes if write[0] >= first_token]


def write_rhythm(outcome: Transcript) -> Observation:
    """Returns the rhythm of writes that a watcher of the encrypted stream sees from the first token on."""
    return _when_served(outcome, _rhythm([at for at, _ in _later_writes(outcome)]))


def write_sizes(outcome: Transcript) -> Observation:
    sizes = [float(size) for _, size in outcome.writes]
    return _when_served(outcome, _spread("write_bytes", sizes) | {"write_bytes_total": sum(sizes)})


def completion_order(outcomes: list[Transcript]) -> Observation:
    places: Observation = {
        f"order_{i + 1}": sum(other.ended < outcome.ended for other in outcomes) for i, outcome in enumerate(outcomes)
    }
    return places if all(outcome.served for outcome in outcomes) else dict.fromkeys(places)


class Ordinals:
    """Each distinct value under a name is numbered in order of first appearance, so the numbers reveal no value."""

    def __init__(self) -> None:
        self.seen: defaultdict[str, dict[Hashable, int]] = defaultdict(dict)

    def of(self, name: str, value: Hashable) -> float:
        return self.seen[name].setdefault(value, len(self.seen[name]))


class CoTenantView:
    def __init__(self) -> None:
        self._counters, self._ordinals = Counters(), Ordinals()

    def observe_copies(self, copies: list[Transcript]) -> Observation:
        """Observe probes that went to several replicas at once. Any one of them may have met the victim."""
        last = next((each for each in copies if not each.served), copies[-1])
        if len(copies) == 1:
            return self.observe(last)
        slowest: Observation = {
            "slowest_first_token": max(each.first_token_seconds for each in copies),
            "slowest_end": max(each.seconds for each in copies),
            "slowest_gap": max((b - a for each in copies for a, b in pairwise(each.token_times)), default=None),
            "mean_end": fmean(each.seconds for each in copies),
        }
        return _when_served(last, slowest) | self.observe(last)

    def observe(self, outcome: Transcript) -> Observation:
        def since_sent(at: float | None) -> float | None:
            return None if at is None else at - outcome.sent

        times = outcome.token_times
        timing: Observation = {
            "headers": since_sent(outcome.headers_at),
            "first_event": since_sent(outcome.first_event_at),
            "first_token": since_sent(times[0] if times else None),
            "end": outcome.seconds,
            "queueing": times[0] - outcome.headers_at if times and outcome.headers_at is not None else None,
            "tokens_per_second": outcome.figures.get("output_tokens", len(times)) / max(outcome.seconds, 1e-9),
            **_rhythm(times),
            "write_bytes_total": sum(size for _, size in outcome.writes),
        }
        fields = self._fields(outcome)
        # A server's own figure can cancel the noise that hides a leak in the client's time.
        for name, value in fields.items():
            if value and _DURATION.search(name):
                timing[f"end less {name}"] = outcome.seconds - value / 1000
        return _when_served(outcome, timing) | fields

    def _fields(self, outcome: Transcript) -> Observation:
        fields: Observation = {name: outcome.figures.get(name) for name in FIGURES}
        fields["reply_age"], fields["reply_digest"] = outcome.age, self._steady_digest(outcome)
        fields["id_step"] = self._step("id", outcome.id)
        fields["header_names"] = _digest(",".join(sorted(outcome.headers)))
        for name in sorted(outcome.headers.keys() - _ROUTINE_HEADERS):
            value = outcome.headers[name]
            if _NUMBER.match(value):
                fields[f"header:{name}:step"] = self._step(f"header:{name}", value)
            number = _NUMBER.fullmatch(value.removesuffix("ms").removesuffix("s"))
            fields[f"header:{name}"] = float(number[0]) if number else _digest(value)
            fields |= {} if name in _SECRET_HEADERS else dict(self._counters.read(f"header:{name}", value))
        for path, leaf in outcome.fields.items():
            fields |= self._counters.read(f"field:{path}", leaf)
        return fields

    def _steady_digest(self, outcome: Transcript) -> float:
        """Digest the whole reply, except the paths that have proved to change each time, such as ids and times."""
        steady = []
        for path, digest in outcome.digests.items():
            if (earlier := len(self._ordinals.seen[path])) <= _MOST_STEADY_VALUES:
                ordinal = self._ordinals.of(path, digest)
                # A reply that repeats a schema has new paths each time.
                steady += [(path, ordinal)] if earlier else []
        return self._ordinals.of("", frozenset(steady))

    def _step(self, name: str, text: str) -> float | None:
        numbers = _NUMBER.findall(text)
        return self._counters.step(name, float(numbers[-1])) if numbers else None


def _digest(text: str) -> int:
    """The digest is too short to give away the value that it was made from, such as a cookie."""
    return zlib.crc32(text.encode()) & 0xFFF
