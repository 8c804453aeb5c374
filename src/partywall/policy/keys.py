"""Give a tenant a key, or take one away. The policy holds only digests."""

import hashlib
import re
import secrets
from pathlib import Path

from partywall.errors import UserError, did_you_mean
from partywall.policy.editing import editing
from partywall.policy.schema import Key
from partywall.policy.values import NAME_PATTERN

_SHORTEST_PREFIX = 4
_SHOWN = 12


def new_key() -> str:
    return f"pw-{secrets.token_urlsafe(32)}"


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def add_key(path: Path, tenant: str, user: str | None, sensitive: bool, may_be_new: bool = False) -> tuple[str, bool]:
    """Returns the new key, which is stored nowhere, and whether the tenant is new."""
    if not all(re.fullmatch(NAME_PATTERN, name) for name in filter(None, (tenant or " ", user))):
        raise UserError("a name may hold only letters, digits and . _ @ -")
    key = new_key()
    entry = {"sha256": digest_of(key)} | ({"user": user} if user else {})
    with editing(path) as (document, plan):
        known = plan.tenants.get(tenant)
        if not (known or sensitive or may_be_new):
            nearest = did_you_mean(tenant, plan.tenants)
            raise UserError(f"the policy has no tenant named {tenant}{nearest or '.'} To add that tenant, pass --new")
        if known and sensitive and not known.sensitive:
            raise UserError(f"{tenant} is already a tenant; set `sensitive: true` on it in the policy")
        if known:
            own = document["tenants"][list(plan.tenants).index(tenant)]
            # The list is replaced, since other tenants may share the old one through a YAML alias.
            own["keys"] = [*own.get("keys", ()), entry]
        else:
            document["tenants"].append({"name": tenant, **({"sensitive": True} if sensitive else {}), "keys": [entry]})
    return key, not known


def revoke_key(path: Path, tenant: str, prefix: str) -> int:
    """Remove every entry whose digest starts with `prefix`, and return how many keys the tenant has left."""
    if not re.fullmatch(rf"[0-9a-fA-F]{{{_SHORTEST_PREFIX},64}}", prefix):
        # The message does not quote the argument, since it may be the key itself.
        raise UserError(
            f"give the first {_SHORTEST_PREFIX} or more hex digits of the key's SHA-256 digest, not the key"
        )
    with editing(path) as (document, plan):
        if tenant not in plan.tenants:
            raise UserError(f"the policy has no tenant named {tenant}")
        keys = plan.tenants[tenant].config.keys
        digests = [_digest(key, plan.folder) for key in keys]
        found = {digest for digest in digests if digest.startswith(prefix.lower())}
        if len(found) != 1:
            names = ", ".join(describe_key(key, plan.folder) for key in keys)
            raise UserError(f"{len(found)} keys of {tenant} start with {prefix}; it has {names or 'none'}")
        own = document["tenants"][list(plan.tenants).index(tenant)]
        own["keys"] = [entry for entry, digest in zip(own["keys"], digests, strict=True) if digest not in found]
    return len(own["keys"])


def describe_key(key: Key, folder: Path) -> str:
    return _digest(key, folder)[:_SHOWN] or f"one in {key.env or key.file}, which is not set here"


def _digest(key: Key, folder: Path) -> str:
    secret = key.read(folder)
    return key.sha256.lower() if key.sha256 else secret and digest_of(secret)
