"""Who is asking. Nothing in a request's body has a say."""

import hashlib
import hmac
from typing import NamedTuple

from partywall.errors import UserError
from partywall.gateway.environment import secret_from
from partywall.gateway.refusal import Refusal
from partywall.gateway.request.jwt import JwtVerifier
from partywall.policy.plan import Plan, TenantPlan

PROOF_HEADER = "x-partywall-proof"


class Caller(NamedTuple):
    tenant: TenantPlan
    user: str


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _refused(message: str) -> Refusal:
    return Refusal(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


class Identifier:
    def __init__(self, plan: Plan) -> None:
        self._tenants = plan.tenants
        self._keys: dict[bytes, tuple[bytes, Caller]] = {}
        for tenant in plan.tenants.values():
            for key in tenant.config.keys:
                purpose = f"a key of {tenant.name}"
                digest = _digest(secret_from(key.env, purpose)) if key.env else bytes.fromhex(key.sha256 or "")
                if digest in self._keys:
                    raise UserError(f"{purpose} is also a key of {self._keys[digest][1].tenant.name}")
                self._keys[digest] = digest, Caller(tenant, f"user:{key.user}" if key.user else f"key:{digest.hex()}")
        identity = plan.policy.identity
        self.tokens = JwtVerifier(identity.jwt, plan.folder) if identity.jwt else None
        self._trusted = identity.trusted_header
        if self._trusted:
            self._proof = _digest(secret_from(self._trusted.proof.env, "the trusted header's proof", 32))

    def identify(self, headers: dict[str, str]) -> Caller:
        if self._trusted and (PROOF_HEADER in headers or self._trusted.tenant.lower() in headers):
            if not hmac.compare_digest(_digest(headers.get(PROOF_HEADER, "")), self._proof):
                raise _refused("the tenant header came without proof of its sender")
            return self._named(headers.get(self._trusted.tenant.lower()), headers.get(self._trusted.user.lower()))
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer, key = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if bearer and key and bearer != key:
            raise _refused("Authorization and x-api-key disagree")
        if not (credential := bearer or key):
            raise _refused("send a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`")
        # The look-up is by digest, so its time says nothing about how near a guess came.
        digest = _digest(credential)
        if (known := self._keys.get(digest)) and hmac.compare_digest(known[0], digest):
            return known[1]
        if self.tokens and (claims := self.tokens.verify(credential)):
            return self._named(*claims)
        raise _refused("the key is not valid")

    def _named(self, name: object, user: object) -> Caller:
        tenant = self._tenants.get(name) if isinstance(name, str) else None
        if tenant is None:
            raise Refusal(403, "unknown_tenant", "the credentials name no tenant of this gateway")
        if not (isinstance(user, str) and user) and tenant.rules.caching.kv_cache_scope == "per_user":
            raise Refusal(403, "unknown_user", "this tenant's cache is per user, and the credentials name none")
        return Caller(tenant, f"user:{user}")
