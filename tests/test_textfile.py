import gzip

import pytest

from partywall.errors import UserError
from partywall.textfile import read_text

UNICODE = ["utf-8", "utf-16-le", "utf-16-be"]
WESTERN = ["a", "a\u20ac", "t \xb5s,\xe9t\xe9\n", "# \xa7\xa7\xa7 \xb1\xb0\xbd\n", "1,0.5\n" * 2000 + "Gr\xf6\xdfe"]
OTHER = ["# 延迟\n", "a: задержка\n", "t,ไทย,😀\n", "# coding: cp1252 延迟"]


def read(tmp_path, raw):
    (path := tmp_path / "file").write_bytes(raw)
    return read_text(path)


@pytest.mark.parametrize("text", WESTERN + OTHER, ids=lambda text: ascii(text[:12]))
def test_unicode_with_or_without_a_mark(tmp_path, text):
    for encoding in UNICODE:
        assert read(tmp_path, text.encode(encoding)) == text
    for encoding in [*UNICODE, "utf-32-le", "utf-32-be"]:
        assert read(tmp_path, ("\ufeff" + text).encode(encoding)) == text


@pytest.mark.parametrize("text", [*WESTERN, "", "\u20ac", "\u201cx\u201d"], ids=lambda text: ascii(text[:12]))
def test_windows_1252(tmp_path, text):
    assert read(tmp_path, text.encode("cp1252")) == text


def test_line_endings_become_line_feeds(tmp_path):
    assert read(tmp_path, b"a\r\nb\rc\n\x1a") == "a\nb\nc\n"


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"PK\x03\x04abc", "workbook or an archive"),
        (b"\xd0\xcf\x11\xe0abc", "workbook or an archive"),
        (gzip.compress(b"a", mtime=0), "workbook or an archive"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "not a text file"),
        (b"ab\x81\x8d", "not a text file"),
        ("a,b".encode("utf-16")[:-1], "not a text file"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, raw, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, raw)


def test_one_byte_of_windows_1252_does_not_change_how_the_rest_is_read(tmp_path):
    assert read(tmp_path, b"# caf\xe9\n" + "name: forêt".encode()) == "# café\nname: forêt"
