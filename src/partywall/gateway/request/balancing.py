"""Spread conversations over backends: consistent hashing with bounded loads (Mirrokni, Thorup and Zadimoghaddam).

Invariant: a load counts only the requests of one party, so a sensitive tenant's requests change nobody else's route.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping

from partywall.wire.dialect import Dialect, objects
from partywall.wire.shape import Json, encode

MOST_OVER_THE_MEAN, _SLACK = 1.2, 2
_OPENING_BYTES = 6000


def conversation_of(dialect: Dialect, request: Json, bulk: bytes) -> bytes:
    """What stays the same from turn to turn: the start of the first user's message, or of the prompt."""
    prompt = request.get(dialect.prompt_field)
    first = next((turn for turn in objects(prompt) if turn.get("role") == "user"), prompt)
    return (bulk if prompt is None else encode(first))[:_OPENING_BYTES]


def in_order(conversation: bytes, weights: Mapping[str, float], loads: Counter[str]) -> list[str]:
    """The conversation's own order of the backends, with those last that have clearly more than their part."""
    seed = hashlib.blake2b(conversation, digest_size=16).digest()
    each = MOST_OVER_THE_MEAN * sum(loads[name] for name in weights) / sum(weights.values())

    def rank(name: str) -> tuple[bool, float]:
        draw = (int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6, key=seed).digest()) + 0.5) / (1 << 48)
        return loads[name] >= each * weights[name] + _SLACK, -math.log(draw) / weights[name]

    return sorted(weights, key=rank)
