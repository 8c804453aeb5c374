"""Read a text file as people save them, and save it in the same way."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path

from partywall.errors import UserError

_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_LONGEST_LINE = 1 << 27
_ENCODINGS = ("utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", "cp1252")
_WINDOWS_1252 = "partywall-cp1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Decode only the invalid UTF-8 bytes as Windows-1252, so that they never change how the rest is read."""
    if not (isinstance(error, UnicodeDecodeError) and error.encoding == "utf-8"):
        raise error
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_WINDOWS_1252, _as_windows_1252)


def read_text(path: Path, most_characters: int | None = None) -> str:
    """Returns the text without its byte-order mark, and with every line ending as a line feed."""
    with _opened(path) as file:
        text = file.read(most_characters and most_characters + 1)
    if most_characters and len(text) > most_characters:
        raise UserError(f"{path} is too large: it has over {most_characters:,} characters")
    return _plain(_checked(path, text))


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file that may be too large to hold in memory."""
    with _opened(path) as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise UserError(f"{path} has a line of over {_LONGEST_LINE:,} characters")
            yield _plain(_checked(path, line.removesuffix("\n")))


def saved_like(path: Path, text: str) -> bytes:
    """Encode `text` with the encoding, the byte-order mark and the line endings of the file at `path`."""
    raw, lines = path.read_bytes(), read_text(path).splitlines()
    exact = (name for name in _ENCODINGS if _plain(raw.decode(name, "replace")).splitlines() == lines)
    saved = raw.decode(encoding := next(exact, "utf_8"), "replace")
    mark, newline = "\ufeff" * saved.startswith("\ufeff"), "\r\n" if "\r\n" in saved else "\n"
    return (mark + text.replace("\n", newline)).encode(encoding, "backslashreplace")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with io.BufferedReader(io.FileIO(path)) as file:
            if (head := file.peek(4)).startswith(_ARCHIVES):
                raise UserError(f"{path} is a workbook or an archive; unpack it, or save it as text")
            # YAML and JSON tell UTF-8, UTF-16 and UTF-32 apart by the same rule.
            yield io.TextIOWrapper(file, json.detect_encoding(head), _WINDOWS_1252)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise _not_text(path) from None


def _checked(path: Path, text: str) -> str:
    if "\0" in text:
        raise _not_text(path)
    return text


def _plain(text: str) -> str:
    return text.lstrip("\ufeff").rstrip("\x1a")


def _not_text(path: Path) -> UserError:
    return UserError(f"{path} is not a text file; save it as UTF-8")
