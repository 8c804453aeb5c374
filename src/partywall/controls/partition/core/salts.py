"""The cache partition: salts, and the hand-over of slots on an engine that has none.

Invariants:
- A scope's salt is the same on every replica and after key rotation, and unguessable without the secret.
- A slot's tag names the only partition whose tokens it can hold. A slot with no tag may hold anyone's.
- A request may reuse a slot's tokens only if the slot has the request's own tag.
"""

import hashlib
import hmac
import secrets
from functools import lru_cache

Scope = tuple[str, ...]
QUARANTINE_SECONDS = 5.0
"""A slot rests this long, since an abandoned request may still be in transit and must not land after the next one."""


@lru_cache(maxsize=1 << 16)
def salt_of(secret: bytes, scope: Scope) -> str:
    parts = (part.encode(errors="surrogatepass") for part in scope)
    return hmac.digest(secret, b"".join(len(part).to_bytes(4) + part for part in parts), "sha256").hex()


def single_use_salt() -> str:
    return secrets.token_hex(32)


def rank_of(salt: str | None, ranks: int) -> int | None:
    """Returns the data-parallel rank that holds a partition's cache, or None with one rank or no salt."""
    return int(salt[-8:], 16) % ranks if salt and ranks > 1 else None


def tag_of(salt: str | None) -> str:
    """Tags go to the store, so they must not give the salt away."""
    return hashlib.sha256(salt.encode()).hexdigest()[:32] if salt else ""


def may_reuse(tag: str, slot_tag: str) -> bool:
    return bool(tag) and slot_tag == tag


def tag_after(tag: str, slot_tag: str, produced: bool) -> str:
    """The last owner's tokens are known to be gone only once the new owner's request has produced a token."""
    return tag if produced or slot_tag == tag else ""
