"""Read a text file however it was saved, and save it in the same way."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from partywall.errors import UserError

_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Nearly any bytes pass for UTF-16 with no byte-order mark, so it is a candidate only where the first letter has a zero.
_BY_PLACE_OF_ZERO = {0: ["utf_32", "utf_16_be"], 1: ["utf_16_le"]}
_HEAD_BYTES, _LONGEST_LINE = 1 << 20, 1 << 27
_ENCODINGS = ("utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", "cp1252")


def read_text(path: Path) -> str:
    """The text, with no byte-order mark and with every line ending as a line feed."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    return _plain(str(_decoded(path, raw)))


def read_lines(path: Path) -> Iterator[str]:
    """For a file too large to hold. Its encoding is judged by its beginning."""
    try:
        with io.BufferedReader(io.FileIO(path), _HEAD_BYTES) as file:
            head = file.peek()
            # Four bytes end a character in any encoding, if the last is ASCII or zero.
            ends = (end for end in range(len(head) // 4 * 4, 0, -4) if head[end - 1] < 0x80)
            encoding = _decoded(path, head[: next(ends, 0)] if len(head) > _HEAD_BYTES // 32 else head).encoding
            text = io.TextIOWrapper(file, encoding, "replace")
            while line := text.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise UserError(f"{path} has a line of over {_LONGEST_LINE:,} characters")
                yield _plain(line.removesuffix("\n"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _decoded(path: Path, raw: bytes) -> CharsetMatch:
    if raw.startswith(_ARCHIVES):
        raise UserError(f"{path} is a workbook or an archive; unpack it, or save it as text")
    # Tables and policies are not prose. A tiny sample and no threshold keep the library from judging their wording.
    match = from_bytes(
        raw,
        cp_isolation=_BY_PLACE_OF_ZERO.get(raw[:2].find(0), _USUAL),
        threshold=math.inf,
        steps=1,
        chunk_size=1,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not a text file; save it as UTF-8")
    return match


def saved_like(path: Path, text: str) -> bytes:
    """`text` in the encoding of the file at `path`, with that file's byte-order mark and line endings."""
    raw, plain = path.read_bytes(), read_text(path)
    encoding = next(name for name in _ENCODINGS if _plain(raw.decode(name, "replace")) == plain)
    saved = raw.decode(encoding)
    mark, newline = "\ufeff" if saved.startswith("\ufeff") else "", "\r\n" if "\r\n" in saved else "\n"
    return (mark + text.replace("\n", newline)).encode(encoding, "backslashreplace")


def _plain(text: str) -> str:
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
