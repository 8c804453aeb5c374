"""The dialects, by name."""

from partywall.wire.chat import Chat
from partywall.wire.completions import Completions
from partywall.wire.dialect import Dialect
from partywall.wire.embeddings import Embeddings
from partywall.wire.messages import CountTokens, Messages
from partywall.wire.responses import Responses

CHAT = Chat()
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CHAT, Completions(), Responses(), Messages(), CountTokens(), Embeddings())
}
BY_PATH = {dialect.path: dialect for dialect in DIALECTS.values()}
