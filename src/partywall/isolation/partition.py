"""Salts: the same for a scope on every replica and after key rotation, and unguessable without the secret."""

import hmac
import secrets
from functools import lru_cache

from partywall.policy.plan import Scope


@lru_cache(maxsize=1 << 16)
def salt_of(secret: bytes, scope: Scope) -> str:
    parts = (part.encode(errors="surrogatepass") for part in scope)
    return hmac.digest(secret, b"".join(len(part).to_bytes(4) + part for part in parts), "sha256").hex()


def single_use_salt() -> str:
    return secrets.token_hex(32)
