"""Give a tenant a key, or take one away. The policy holds only digests."""

import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import Any

from partywall.errors import UserError
from partywall.policy import splicing
from partywall.policy.editing import Draft, rewriting
from partywall.policy.loading import parse_policy
from partywall.policy.schema import Key
from partywall.policy.values import NAME_PATTERN

_SHORTEST_PREFIX = 4
_SHOWN = 12


def new_key() -> str:
    return f"pw-{secrets.token_urlsafe(32)}"


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def add_key(path: Path, tenant: str, user: str | None, sensitive: bool) -> tuple[str, bool]:
    """The key, which is stored nowhere, and whether the tenant is new."""
    if not all(re.fullmatch(NAME_PATTERN, name) for name in filter(None, (tenant or " ", user))):
        raise UserError("a name may hold only letters, digits and . _ @ -")
    key = new_key()
    entry = {"sha256": digest_of(key)} | ({"user": user} if user else {})
    with rewriting(path) as draft:
        known = draft.plan.tenants.get(tenant)
        if known and sensitive and not known.sensitive:
            raise UserError(f"{tenant} is already a tenant; set `sensitive: true` on it in the policy")
        tenants, own = _nodes(draft, tenant)
        if not known:
            settings = {"name": tenant, **({"sensitive": True} if sensitive else {}), "keys": [entry]}
            draft.text = splicing.append(draft.text, tenants, settings)
        elif keys := splicing.child(own, "keys"):
            draft.text = splicing.append(draft.text, keys, entry)
        else:
            draft.text = splicing.add_key(draft.text, own, "keys", [entry])
        _confirm(path, draft, tenant, [*(known.config.keys if known else ()), Key.model_validate(entry)])
    return key, not known


def revoke_key(path: Path, tenant: str, prefix: str) -> int:
    """Returns how many keys the tenant has left."""
    if not re.fullmatch(rf"[0-9a-fA-F]{{{_SHORTEST_PREFIX},64}}", prefix):
        # It is not repeated, since it may be the key itself.
        raise UserError(
            f"give the first {_SHORTEST_PREFIX} or more hex digits of the key's SHA-256 digest, not the key"
        )
    with rewriting(path) as draft:
        if tenant not in draft.plan.tenants:
            raise UserError(f"the policy has no tenant named {tenant}")
        keys = draft.plan.tenants[tenant].config.keys
        found = [position for position, key in enumerate(keys) if _digest(key).startswith(prefix.lower())]
        if len(found) != 1:
            names = ", ".join(_digest(key)[:_SHOWN] or f"one in {key.env}, which is not set here" for key in keys)
            raise UserError(f"{len(found)} keys of {tenant} start with {prefix}; it has {names or 'none'}")
        if splicing.child(own := _nodes(draft, tenant)[1], "keys"):
            draft.text = splicing.remove(draft.text, own, "keys", found[0])
        _confirm(path, draft, tenant, [key for position, key in enumerate(keys) if position != found[0]])
    return len(keys) - 1


def _digest(key: Key) -> str:
    secret = os.environ.get(key.env or "", "").strip()
    return key.sha256.lower() if key.sha256 else secret and digest_of(secret)


def _nodes(draft: Draft, tenant: str) -> tuple[Any, Any]:
    tenants = splicing.child(splicing.compose(draft.text), "tenants")
    return tenants, dict(zip(draft.plan.tenants, tenants.value, strict=True)).get(tenant)


def _confirm(path: Path, draft: Draft, tenant: str, keys: list[Key]) -> None:
    """With anchors and aliases, a change to the text can reach other tenants, or none."""
    expected = {name: each.config.keys for name, each in draft.plan.tenants.items()} | {tenant: keys}
    if {name: each.config.keys for name, each in parse_policy(path, draft.text).tenants.items()} != expected:
        raise UserError(f"the keys of {tenant} come from a YAML alias, or are shared by one; edit {path} by hand")
