"""Read a text file however it was saved, and save it in the same way."""

import math
from pathlib import Path

from charset_normalizer import from_bytes

from partywall.errors import UserError

_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Nearly any bytes pass for UTF-16 with no byte-order mark, so it is a candidate only where the first letter has a zero.
_BY_PLACE_OF_ZERO = {0: ["utf_32", "utf_16_be"], 1: ["utf_16_le"]}
_ENCODINGS = ("utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", "cp1252")


def read_text(path: Path) -> str:
    """The text, with no byte-order mark and with every line ending as a line feed."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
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
    if match is None or "\0" in (text := str(match)):
        raise UserError(f"{path} is not a text file; save it as UTF-8")
    return _plain(text)


def saved_like(path: Path, text: str) -> bytes:
    """`text` in the encoding of the file at `path`, with that file's byte-order mark and line endings."""
    raw, plain = path.read_bytes(), read_text(path)
    encoding = next(name for name in _ENCODINGS if _plain(raw.decode(name, "replace")) == plain)
    saved = raw.decode(encoding)
    mark, newline = "\ufeff" if saved.startswith("\ufeff") else "", "\r\n" if "\r\n" in saved else "\n"
    return (mark + text.replace("\n", newline)).encode(encoding, "backslashreplace")


def _plain(text: str) -> str:
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
