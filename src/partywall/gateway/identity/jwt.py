"""Verify JWTs against the keys at hand. Verifying never waits."""

import contextlib
from typing import Any

import jwt

from partywall.gateway.identity.key_ring import ALGORITHMS, KeyRing

_LEEWAY_SECONDS = 30


class UnknownKeyId(Exception):
    """The token may be valid under a key that has not been fetched yet."""

    def __init__(self, key_id: str | None) -> None:
        super().__init__()
        self.key_id = key_id


class JwtVerifier(KeyRing):
    def verify(self, token: str) -> tuple[object, object] | None:
        """Returns the tenant and user claims, or None if invalid. Raises `UnknownKeyId` if a fetch might help."""
        with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
            header = jwt.get_unverified_header(token)
            key_id, algorithm = header.get("kid"), header.get("alg")
            if algorithm not in ALGORITHMS:
                return None
            if not (keys := self.named(key_id)):
                self._decode(token, None)  # An expired or foreign token is not worth a fetch.
                raise UnknownKeyId(key_id)
            for key in keys:
                if key.algorithm_name == algorithm:
                    with contextlib.suppress(jwt.InvalidSignatureError):
                        claims = self._decode(token, key)
                        return _claim(claims, self.config.tenant_claim), _claim(claims, self.config.user_claim)
        return None

    def _decode(self, token: str, key: jwt.PyJWK | None) -> dict[str, Any]:
        """With no key, the claims are checked but prove nothing."""
        return jwt.decode(
            token,
            key or "",
            [key.algorithm_name] if key else [],
            {
                "require": ["exp", "iss", "aud"],
                "verify_signature": key is not None,
                "verify_exp": True,
                "verify_iss": True,
                "verify_aud": True,
            },
            audience=self.config.audience,
            issuer=[self.config.issuer],  # Given a string, PyJWT 2.10.0 accepts any part of it.
            leeway=_LEEWAY_SECONDS,
        )


def _claim(claims: object, path: str) -> object:
    """Follow a dotted path. At each level the longest name wins, since a name may have dots of its own."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    name = path
    while name := name.rpartition(".")[0]:
        if name in claims:
            return _claim(claims[name], path[len(name) + 1 :])
    return None
