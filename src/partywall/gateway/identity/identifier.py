"""Identify the caller from a request's headers. Its body is never consulted."""

import hashlib
import hmac
from typing import NamedTuple

from partywall.errors import UserError
from partywall.gateway.environment import secret_from
from partywall.gateway.identity.jwt import JwtVerifier, UnknownKeyId
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import Plan
from partywall.policy.schema import Secret

PROOF_HEADER = "x-partywall-proof"
_CHALLENGE = {"www-authenticate": "Bearer"}
_NOT_VALID = "the key is not valid"


class Caller(NamedTuple):
    tenant: object
    """This is the name that the credentials give, which may match no tenant."""
    user: str | None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _refused(message: str) -> Refusal:
    return Refusal(401, "invalid_api_key", message, headers=_CHALLENGE)


class KeyNotFetched(Refusal):
    """The token is worth one more try after `wait`. To the client this is like any other wrong key."""

    def __init__(self, verifier: JwtVerifier, key_id: str | None) -> None:
        super().__init__(401, "invalid_api_key", _NOT_VALID, headers=_CHALLENGE)
        self._verifier, self._key_id = verifier, key_id

    async def wait(self) -> None:
        await self._verifier.wait_for(self._key_id)


class Identifier:
    def __init__(self, plan: Plan, earlier: "Identifier | None" = None) -> None:
        """This never fails: a credential that cannot be set up lets nobody in, and is named in `problems`."""
        self.problems: list[str] = []
        self._keys: dict[bytes, tuple[bytes, Caller]] = {}
        self.tenants = set(plan.tenants)
        self._read_keys(plan)
        identity = plan.policy.identity
        self.jwt: JwtVerifier | None = (
            earlier.jwt if earlier and earlier.jwt and earlier.jwt.config == identity.jwt else None
        )
        if identity.jwt and not self.jwt:
            self.jwt = JwtVerifier(identity.jwt, plan.folder)
        self._trusted = identity.trusted_header
        self._proof = b""
        if self._trusted and (proof := self._secret(plan, self._trusted.proof, "the trusted header's proof", 32)):
            self._proof = _digest(proof)

    def _read_keys(self, plan: Plan) -> None:
        shared = []
        for tenant in plan.tenants.values():
            for key in tenant.config.keys:
                purpose = f"a key of {tenant.name}"
                if key.sha256:
                    digest = bytes.fromhex(key.sha256)
                elif secret := self._secret(plan, key, purpose):
                    digest = _digest(secret)
                else:
                    continue
                if digest in self._keys:
                    self.problems.append(f"{purpose} is also a key of {self._keys[digest][1].tenant}")
                    shared.append(digest)
                user = f"user:{key.user}" if key.user else f"key:{digest.hex()}"
                self._keys[digest] = digest, Caller(tenant.name, user)
        for digest in shared:
            self._keys.pop(digest, None)

    def _secret(self, plan: Plan, source: Secret, purpose: str, shortest: int = 1) -> str | None:
        try:
            return secret_from(source, purpose, shortest, plan.folder)
        except UserError as error:
            self.problems.append(str(error))
            return None

    def identify(self, headers: dict[str, str]) -> Caller:
        if self._trusted and (PROOF_HEADER in headers or self._trusted.tenant.lower() in headers):
            if not hmac.compare_digest(_digest(headers.get(PROOF_HEADER, "")), self._proof):
                raise _refused("the tenant header came without proof of its sender")
            return _named(headers.get(self._trusted.tenant.lower()), headers.get(self._trusted.user.lower()))
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer, key = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not (bearer or key):
            raise _refused("send a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`")
        if not (bearer and key) or bearer == key:
            return self._caller_with(bearer or key)
        # A client may send a key that is left over from another service, beside its own.
        callers, refusals = list[Caller](), list[Refusal]()
        for credential in (bearer, key):
            try:
                callers.append(self._caller_with(credential))
            except Refusal as refusal:
                refusals.append(refusal)
        if callers[1:] and callers[0] != callers[1]:
            raise _refused("Authorization and x-api-key disagree")
        if not callers:
            raise next((each for each in refusals if isinstance(each, KeyNotFetched)), refusals[0])
        return callers.pop()

    def _caller_with(self, credential: str) -> Caller:
        # The look-up is by digest, so its time says nothing about how near a guess came.
        digest = _digest(credential)
        if (known := self._keys.get(digest)) and hmac.compare_digest(known[0], digest):
            return known[1]
        if self.jwt:
            try:
                if claims := self.jwt.verify(credential):
                    return _named(self._tenant_in(claims[0], self.jwt.config.groups), claims[1])
            except UnknownKeyId as unknown:
                raise KeyNotFetched(self.jwt, unknown.key_id) from None
        raise _refused(_NOT_VALID)

    def _tenant_in(self, claim: object, groups: dict[str, str]) -> object:
        """A list claim must name exactly one tenant. With `groups`, only the groups that it maps count in a list."""
        names = {groups.get(claim, claim)} if type(claim) is str else set()
        if isinstance(claim, list):
            names = {groups.get(name, "") if groups else name for name in claim if type(name) is str}
        return known[0] if len(known := [name for name in names if name in self.tenants]) == 1 else None


def _named(tenant: object, user: object) -> Caller:
    return Caller(tenant, f"user:{user}" if isinstance(user, str) and user else None)
