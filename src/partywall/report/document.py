"""`report.json`, and where in it each finding stands."""

import msgspec

from partywall.audit.verdict.findings import Report
from partywall.wire.shape import Json

_INDENT = "  "


def render_json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=len(_INDENT)) + b"\n"


def regions(document: bytes, field: str, key: str | None = None) -> list[Json]:
    """Returns SARIF regions: the line of a top-level field or, given `key`, that key's line in each of its items.

    JSON escapes line breaks and quotes, so no text within the report can pass for one of these lines.
    """
    wanted = f'{_INDENT * 3}"{key}":' if key else f'{_INDENT}"{field}":'
    found, inside = [], False
    for number, line in enumerate(document.decode().split("\n"), 1):
        if line.startswith(f'{_INDENT}"'):
            inside = line.startswith(f'{_INDENT}"{field}":')
        if inside and line.startswith(wanted):
            # SARIF counts columns in UTF-16 units, from 1, and ends a region just past its last character.
            end = len(line.removesuffix(",").encode("utf-16-le")) // 2 + 1
            found.append({"startLine": number, "startColumn": line.index('"') + 1, "endLine": number, "endColumn": end})
    return found
