"""Check that an engine goes on from an assistant's text, and does not start a new reply after it."""

from partywall.controls.partition.core.salts import single_use_salt
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.canary import Canary, Sender
from partywall.gateway.refusal import Refusal
from partywall.wire.routes import CHAT

_QUESTION = Canary("Canary: count.", 0)
_BEGINNING = "one two three"


async def continues_chat(backend: Backend, model: str) -> bool:
    """Going on adds only the text's own tokens to the prompt. A new reply would add the template's as well."""
    sender = Sender(backend, CHAT, model)
    request = sender.request(_QUESTION.text)
    continued = CHAT.continued(request, _BEGINNING) | backend.adapter.resumes["chat"]
    try:
        before, after = [
            (await sender.send(_QUESTION, single_use_salt(), request=each)).usage for each in (request, continued)
        ]
    except Refusal as refusal:
        if refusal.status >= 500:
            raise
        return False
    return bool(before and after and 0 < after.prompt - before.prompt <= len(_BEGINNING.split()))
