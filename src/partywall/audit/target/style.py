"""The ways in which servers want a request written."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from partywall.wire.dialect import Dialect

# SGLang's Responses route needs a token limit of at least 3, and OpenAI's at least 16.
_FEWEST_TOKENS = (1, 4, 16)


class Style(NamedTuple):
    limit_field: str | None
    fewest_tokens: int = 1
    stream_usage: bool = False
    ignore_eos: bool = False


def styles(dialect: Dialect) -> Iterator[Style]:
    """Yield the styles to try, the most useful first."""
    if dialect.limit_field is None:
        yield Style(None)
        return
    limit_fields = [dialect.limit_field]
    if dialect.name == "chat":
        limit_fields.append("max_completion_tokens")  # Reasoning models accept no other limit field.
    stream_usage = (True, False) if dialect.terminator else (False,)
    for usage, fewest, field, ignore_eos in product(stream_usage, _FEWEST_TOKENS, limit_fields, (True, False)):
        yield Style(field, fewest, usage, ignore_eos)
