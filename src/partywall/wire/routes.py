"""The dialects, by name and by path."""

import re

from partywall.wire.chat import Chat
from partywall.wire.completions import Completions
from partywall.wire.dialect import Dialect
from partywall.wire.encoding import Detokenize, Embeddings, Rerank, Tokenize
from partywall.wire.messages import CountTokens, Messages
from partywall.wire.responses import Responses

CHAT = Chat()
_ALL = (CHAT, Completions(), Responses(), Messages(), CountTokens(), Embeddings(), Rerank(), Tokenize(), Detokenize())
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in _ALL}
BY_PATH = {dialect.path: dialect for dialect in _ALL}
MODEL_ROUTES = tuple(dialect.name for dialect in _ALL if dialect.runs_model)
TOKENISING_ROUTES = tuple(dialect.name for dialect in _ALL if not dialect.runs_model)
_BEFORE_THE_ROUTE = re.compile(r"^(https?://[^/]*)?/*(v1/+)*", re.IGNORECASE)


def bare_path(target: str) -> str:
    """Strip the host, `/v1` and outer slashes from a request's target. Base URLs are written in all these ways."""
    return _BEFORE_THE_ROUTE.sub("", target).rstrip("/")


_BY_BARE_PATH = {bare_path(path): dialect for dialect in _ALL for path in (dialect.path, *dialect.aliases)}


def dialect_at(target: str) -> Dialect | None:
    return BY_PATH.get(target) or _BY_BARE_PATH.get(bare_path(target))
