"""The numerics probe: one fixed request, whose text and logprobs an invariant engine always gives to the last bit."""

import hashlib

from partywall.controls.partition.core.salts import single_use_salt
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.ticket import Answer, Ticket, own_ticket
from partywall.wire.dialect import objects
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json, encode, object_or_empty

COMPLETIONS = DIALECTS["completions"]
PROBE_TOKENS = 96
# Policies store the digest of its reply, so any change here turns every stored digest into a mismatch.
_PROMPT = "Canary: " + " ".join(f"{number} times {number} is {number * number}." for number in range(2, 22))


def completion_ticket(backend: Backend, rank: int, prompt: str | list[int], tokens: int, **fields: object) -> Ticket:
    """For a greedy reply of exactly so many tokens, to a prompt that the engine must read in full."""
    body: Json = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fields
    return own_ticket(backend, COMPLETIONS, body, single_use_salt(), rank=rank if backend.ranks > 1 else None)


def probe_ticket(backend: Backend, rank: int) -> Ticket:
    return completion_ticket(backend, rank, _PROMPT, PROBE_TOKENS, logprobs=1)


def probe_digest(answer: Answer) -> str | None:
    """None if the reply lacks its logprobs. Its text alone would hide most differences."""
    choice = next(iter(objects(object_or_empty(answer.body).get("choices"))), {})
    values = (choice.get("logprobs") or {}).get("token_logprobs") or ()
    if len(values) != PROBE_TOKENS or None in values:
        return None
    return hashlib.sha256(encode([choice.get("text"), values])).hexdigest()[:32]
