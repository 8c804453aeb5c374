"""Verify JWTs against a key set. No request ever waits for that set to be fetched."""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path

import jwt

from partywall.errors import UserError
from partywall.gateway.events import warn
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import NetworkError
from partywall.policy.schema import Jwt
from partywall.textfile import read_text

# Public-key algorithms only: with HMAC, whoever can read the key set could sign.
_ALGORITHMS = {*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA"}
_REFRESH_SECONDS = 300
_SOONEST_REFRESH = 10
_STALE_SECONDS = 6 * 3600
_LEEWAY_SECONDS = 30


class JwtVerifier:
    def __init__(self, config: Jwt, folder: Path) -> None:
        self.config, self._folder = config, folder
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = 0.0
        self._wanted = asyncio.Event()

    def verify(self, token: str) -> tuple[object, object] | None:
        """The tenant and user claims of a valid token."""
        config = self.config
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
            keys = [key for key in self._keys if key.key_id == key_id or (key_id is None and len(self._keys) == 1)]
            if not keys or now() - self._fetched_at > _STALE_SECONDS:
                self._wanted.set()
                return None
            claims = jwt.decode(
                token,
                keys[0],
                [keys[0].algorithm_name],
                {"require": ["exp", "iss", "aud"]},
                audience=config.audience,
                issuer=config.issuer,
                leeway=_LEEWAY_SECONDS,
            )
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
            return None
        return claims.get(config.tenant_claim), claims.get(config.user_claim)

    async def refresh(self) -> None:
        try:
            keys = jwt.PyJWKSet.from_json(await self._read()).keys
        except (jwt.PyJWTError, ValueError, AttributeError, TypeError, KeyError, NotImplementedError):
            raise UserError("the JWKS is not a valid key set") from None
        except (NetworkError, TimeoutError) as error:
            raise UserError(f"cannot fetch the JWKS: {str(error) or 'no answer'}") from None
        self._keys = [key for key in keys if key.algorithm_name in _ALGORITHMS and key.public_key_use != "enc"]
        self._fetched_at = now()
        if not self._keys:
            raise UserError("the JWKS holds no public signing key")

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_SOONEST_REFRESH)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), _REFRESH_SECONDS)
            self._wanted.clear()
            try:
                await self.refresh()
            except UserError as error:
                warn("jwks_refresh_failed", cause=str(error))

    async def _read(self) -> str:
        if "://" not in (source := self.config.jwks):
            return read_text(self._folder / source)
        address = Address.parse(source.partition("?")[0])
        path = source.partition(address.authority)[2] or "/"
        async with asyncio.timeout(10):
            response = await Client(replace(address, prefix="")).request("GET", path, {}, silence=10)
            body = await response.body()
        if response.status != 200:
            raise NetworkError(f"HTTP {response.status}")
        return body.decode()
