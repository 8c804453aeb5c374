"""An issuer's signing keys, kept fresh. One task fetches for everyone, so no caller sets the issuer's load."""

import asyncio
import contextlib
from pathlib import Path

import jwt

from partywall.errors import UserError
from partywall.gateway.events import warn
from partywall.gateway.identity.key_source import KeySource
from partywall.net.clock import now
from partywall.policy.schema import Jwt

# Each key type and curve has only public-key algorithms, since with HMAC whoever can read the key set could sign.
_SUITED: dict[tuple[str, str | None], tuple[str, ...]] = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA",),
    ("OKP", "Ed448"): ("EdDSA",),
}
ALGORITHMS = {name for names in _SUITED.values() for name in names}
_PUBLIC_FIELDS = ("kid", "kty", "crv", "n", "e", "x", "y")
_REFRESH_SECONDS = 300
_STALE_SECONDS = 6 * 3600
_SHORTEST_PAUSE = 1
# This is shorter than a request's wait, so that a flood of made-up ids delays a real new key but does not shut it out.
_LONGEST_PAUSE = 4
_WAIT_SECONDS = 5
_CALM_SECONDS = 30


class KeyRing:
    def __init__(self, config: Jwt, folder: Path) -> None:
        self.config, self._folder = config, folder
        self._source = KeySource(config, folder)
        self._members: list[object] = []
        self._keys: dict[str | None, list[jwt.PyJWK]] = {}
        self._fetched_at = 0.0
        self._fetches_begun = self._last_ended = 0
        self._fetching = asyncio.Lock()
        self._wanted, self._ended = asyncio.Event(), asyncio.Event()

    def named(self, key_id: str | None) -> list[jwt.PyJWK]:
        """Returns an entry for each key with this id and each algorithm that it verifies, or none if keys are stale."""
        return self._keys.get(key_id, []) if now() - self._fetched_at <= _STALE_SECONDS else []

    async def wait_for(self, key_id: str | None) -> None:
        """Wait until the id is known, a new fetch has not found it, or the time is up."""
        # A fetch that is already under way may have been answered before the key was published.
        begun = self._fetches_begun
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while self._last_ended <= begun and not self.named(key_id):
                    if self._fetches_begun == self._last_ended:
                        self._wanted.set()
                    await self._ended.wait()

    async def refresh(self) -> None:
        """Fetch the keys at a start or a reload, and read the CA file and the discovery document again too."""
        self._source = KeySource(self.config, self._folder)
        await self._fetch()

    async def keep_fresh(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            await asyncio.sleep(pause)
            idle_since = now()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), _REFRESH_SECONDS)
            was_calm, known = now() - idle_since > _CALM_SECONDS, set(self._keys)
            try:
                await self._fetch()
            except UserError as error:
                warn("jwks_refresh_failed", cause=str(error))
            pause = _SHORTEST_PAUSE if was_calm or self._keys.keys() - known else min(2 * pause, _LONGEST_PAUSE)

    async def _fetch(self) -> None:
        # Fetches run one at a time, so that an older answer never replaces a newer one.
        async with self._fetching:
            self._wanted.clear()
            self._fetches_begun += 1
            try:
                members = await self._source.fetch()
                if members != self._members:
                    self._members, self._keys = members, _by_id(members)
                self._fetched_at = now()
            finally:
                self._last_ended = self._fetches_begun
                self._ended.set()
                self._ended = asyncio.Event()
        if not self._keys:
            raise UserError("the JWKS holds no public signing key")


def _by_id(members: list[object]) -> dict[str | None, list[jwt.PyJWK]]:
    usable = [keys for member in members if (keys := _verifiers(member))]
    by_id: dict[str | None, list[jwt.PyJWK]] = {}
    for keys in usable:
        by_id.setdefault(keys[0].key_id, []).extend(keys)
    if len(usable) == 1:
        by_id[None] = usable[0]  # A token need not name the only key.
    return by_id


def _verifiers(member: object) -> list[jwt.PyJWK]:
    """Returns a key for each algorithm that this member of a key set verifies, or an empty list if it is unusable."""
    if not isinstance(member, dict) or member.get("use") == "enc" or not isinstance(member.get("kid"), str | None):
        return []
    try:
        if not {"sign", "verify"}.intersection(member.get("key_ops") or ["verify"]):
            return []
        suited = _SUITED[member["kty"], None if member["kty"] == "RSA" else member["crv"]]
        public = {name: member[name] for name in _PUBLIC_FIELDS if name in member}
        return [jwt.PyJWK(public, name) for name in suited if name == (member.get("alg") or name)]
    except (jwt.PyJWTError, ValueError, AttributeError, TypeError, KeyError):
        return []
