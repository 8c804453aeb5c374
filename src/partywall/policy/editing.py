"""Change a policy file, keeping its comments. It is never left half written, or invalid."""

import contextlib
import fcntl
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.util import load_yaml_guess_indent

from partywall.errors import UserError
from partywall.policy.loading import parse_policy
from partywall.policy.plan import Plan
from partywall.textfile import read_text


@dataclass
class Draft:
    text: str
    plan: Plan
    """Of the text as it was."""


@contextlib.contextmanager
def rewriting(path: Path) -> Iterator[Draft]:
    """Gives the text to change. One editor at a time."""
    target = path.resolve()
    try:
        with _locked(target.parent):
            text = read_text(path)
            yield (draft := Draft(text, parse_policy(path, text)))
            parse_policy(path, draft.text)
            _replace(target, draft.text)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Any]:
    """Gives the document to change."""
    with rewriting(path) as draft:
        yaml = _in_the_style_of(draft.text)
        yield (document := yaml.load(draft.text))
        yaml.dump(document, changed := io.StringIO())
        draft.text = changed.getvalue()


def merge(section: Any, values: dict[str, Any]) -> None:
    """Set `values` at any depth, leaving the other keys and every comment where they are."""
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(section.get(key), dict):
            merge(section[key], value)
        else:
            section[key] = value


def _in_the_style_of(text: str) -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = yaml.brace_single_entry_mapping_in_flow_sequence = True
    yaml.width = 1 << 20
    _, indent, offset = load_yaml_guess_indent(text)
    indent, offset = indent or 2, offset or 0
    yaml.indent(mapping=offset or 2, sequence=max(indent, offset + 2), offset=offset)
    return yaml


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    # The folder, since the file itself is replaced.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(target: Path, text: str) -> None:
    newline = "\r\n" if b"\r\n" in target.read_bytes() else "\n"
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8", newline=newline) as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(target, draft)
        # A gateway that runs as another user must still be able to read it.
        with contextlib.suppress(PermissionError):
            os.chown(draft, target.stat().st_uid, target.stat().st_gid)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)
