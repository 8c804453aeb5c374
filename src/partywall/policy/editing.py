"""Change a policy file, keeping its comments. It is never left half written, or invalid."""

import contextlib
import copy
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from partywall.errors import UserError
from partywall.policy.loading import parse_policy, policy_text
from partywall.policy.plan import Plan
from partywall.policy.splicing import splice
from partywall.textfile import saved_like


@contextlib.contextmanager
def editing(path: Path) -> Iterator[tuple[Any, Plan]]:
    """Yield the document to change and its current plan, and then save it. A lock keeps other editors waiting."""
    target, yaml = path.resolve(), YAML(typ="safe", pure=True)
    try:
        with _locked(target.parent):
            text = policy_text(path)
            plan, old = parse_policy(path, text), yaml.load(text)
            yield (new := copy.deepcopy(old)), plan
            parse_policy(path, text := splice(text, old, new))
            if yaml.load(text) != new:
                raise UserError(f"what must change comes from a YAML alias, or is shared by one; edit {path} by hand")
            _replace(target, saved_like(target, text))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def merge(section: Any, values: dict[str, Any]) -> None:
    """Set `values` at any depth, leaving the other keys where they are."""
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(section.get(key), dict):
            merge(section[key], value)
        else:
            section[key] = value


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    # The lock is on the folder, since the file itself is replaced.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(target: Path, content: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(target, draft)
        # A gateway that runs as another user must still be able to read it.
        with contextlib.suppress(PermissionError):
            os.chown(draft, target.stat().st_uid, target.stat().st_gid)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)
