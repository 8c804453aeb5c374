"""What the columns of a trace mean, and what one of its rows says."""

import math
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from partywall.cost.trace_rows import Cells
from partywall.errors import UserError

_SPELLINGS = {
    "time": "arrived|arrival|starttimes?|starttimeunixnano times?|timestamp|timeunixnano created(at)?|seconds",
    "prompt": "(prompt|context|input|request)(tokens|tokencount)|input(length|lens|usage)|tokens(input|in|prompt) "
    "usagedetailsinput usageinput prompt",
    "output": "(output|generated|completion|response)(tokens|tokencount)|output(length|lens|usage)"
    "|tokens(output|out|completion) usagedetailsoutput usageoutput output",
    "tenant": "tenant|team|teamid",
    "user": "userid user",
    "conversation": "conversation(id)? session(id)? threadid",
    "cached": r"\w*(?<!un)cache(d|read|hit)(input|prompt|content)?(tokens|tokencount) \w*(cacheread|tokenscached)",
    "cache_written": r"\w*cache(creation|write)(input)?(tokens|tokencount)?",
    "reasoning": r"\w*(reasoning|thoughts)(output)?(tokens|tokencount) \w*outputreasoning",
    "total": "total(tokens|tokencount|usage)|tokenstotal usagedetailstotal usagetotal",
    "id": "spanid id requestid",
    "parent": "parent(span|observation|run)id",
    "status": "(http(response)?)?statuscode responsecode (http)?status outcome",
    "level": "level",
    "success": "success",
    "error": "errors? errortype errormessage",
    "cache_hit": "cachehit",
    "type": "type",
    "requests": "requestcount|(num|nummodel|api)?requests",
}
"""Each role has patterns for the letters of a column's name. Of two columns, the one with the earlier pattern wins."""
_NEEDED = ("time", "prompt", "output")
_WRAPPERS = "(attributes|tags|genai|llm|metadata|usageobject|usage(details|metadata)?|response|body|message|fields)*"
_LEFT_OUT = {
    "status": (r"[45]\d\d\b|\w*(fail|error|timeout|cancel)|2$", "failed"),
    "level": ("error", "failed"),
    "success": ("false|0", "failed"),
    "error": (r"(?!(false|0|\[])$)", "failed"),
    "cache_hit": ("true", "were answered from a proxy's cache"),
    "type": (
        "(span|event|trace|agent|chain|tool|retriever|evaluator|guardrail|embedding)$",
        "are not calls of a model",
    ),
}
"""Each entry has a pattern of the values that leave a row out, and the reason. OpenTelemetry's status 2 is an error."""
_BLANK = (None, "", "-", "null", "NULL", "None", "NaN", "\\N")
_COUNT = re.compile(r"(\d{1,3}(?:[, '\u00a0\u202f]\d{3})+|\d+)(?:\.0+)?")
_MOST_TOKENS = 10**9


class Logged(NamedTuple):
    time: float
    tenant: str
    prompt: int
    output: int
    prefix: tuple[int, ...]
    conversation: str
    cached: int
    id: str
    unplaced: int
    """This counts the cache columns' tokens, if the row does not show whether `prompt` includes them."""


class Columns:
    """This reads the rows of one file, and records what they show about the file as a whole."""

    def __init__(self, asked: Mapping[str, str], tenants: Collection[str]) -> None:
        self._asked, self._tenants = asked, tenants
        self._rank, self._names = lru_cache(10_000)(self._rank_of), lru_cache(100)(self._names_in)
        self.missing = {*_NEEDED, *filter(asked.get, asked)}
        self.cache_is_apart = False
        """If true, the prompt's column leaves out the cache columns' tokens, as Anthropic's does."""
        self.parents: dict[str, str] = {}
        self.unread = set[str]()

    def needed_as(self, name: str) -> str | None:
        return next((role for role in (*_NEEDED, "tenant") if role in self._rank(name)), None)

    def read(self, row: Cells) -> Logged | str:
        """Returns the row's request, or the reason why the row is left out."""
        names, cells = self._names(tuple(row)), {}
        for role, found in names.items():
            if given := [row[name] for name in found if row[name] not in _BLANK]:
                cells[role] = given[0]
            if any(each != given[0] for each in given[1:]):
                raise ValueError(f"{' and '.join(found)} could each be {role}; choose one with --columns {role}=NAME")
        if "parent" in cells and "id" in cells:
            self.parents[str(cells["id"])] = str(cells["parent"])
        for role, (values, reason) in _LEFT_OUT.items():
            if role in cells and re.match(values, str(cells[role]), re.IGNORECASE):
                return reason
        if not {"prompt", "output"} <= cells.keys():
            return "have no token counts"
        prompt, output, cached, written, reasoning, total, requests = (
            _count(cells[role], names[role][0]) if role in cells else 0
            for role in ("prompt", "output", "cached", "cache_written", "reasoning", "total", "requests")
        )
        if requests > 1:
            raise ValueError(f"it sums up {requests:,} requests; a trace needs a row for each")
        # A total shows which of the other columns are parts of the prompt and the output, and which come on top.
        sums = [(prompt + a, output + b) for a in (0, cached + written, cached, written) for b in (0, reasoning)]
        if not (whole := next((each for each in sums if not total or sum(each) == total), None)):
            raise ValueError(
                f"{names['prompt'][0]} and {names['output'][0]} add up to {prompt + output:,}, but {names['total'][0]} "
                f"is {total:,}; name the missing column with --columns cached=NAME, or skip the check with total="
            )
        if whole[0] < cached + written:
            whole = prompt + cached + written, whole[1]
        self.cache_is_apart |= whole[0] > prompt
        if not whole[1]:
            return "have no output"
        tenant, user, conversation, id_ = (
            str(cells.get(role, "")) for role in ("tenant", "user", "conversation", "id")
        )
        tenant = user if "tenant" not in names and user in self._tenants else tenant
        prefix = tuple(map(int, ids)) if isinstance(ids := row.get("hash_ids"), list) else ()
        unplaced = 0 if total or whole[0] > prompt else cached + written
        time = _seconds(cells.get("time", ""))
        return Logged(time, tenant, max(1, whole[0]), whole[1], prefix, conversation, cached, id_, unplaced)

    def _rank_of(self, name: str) -> dict[str, tuple[int, int]]:
        """Returns how well the name fits each role that the column can have. The lowest rank is best."""
        ranks = {}
        for role, spellings in _SPELLINGS.items():
            if role in self._asked:
                fits = [bool(self._asked[role]) and f".{name}".endswith(f".{self._asked[role]}")]
            else:
                fits = [bool(re.fullmatch(f"{_WRAPPERS}({each})", _letters(name))) for each in spellings.split()]
            if any(fits) and (role in self._asked or not name.startswith(("input.", "output.", "cost"))):
                ranks[role] = fits.index(True), name.count(".")
        return ranks

    def _names_in(self, header: tuple[str, ...]) -> dict[str, list[str]]:
        names = {}
        for role in _SPELLINGS:
            if ranks := {name: self._rank(name)[role] for name in header if role in self._rank(name)}:
                names[role] = [name for name in ranks if ranks[name] == min(ranks.values())]
        self.missing -= names.keys()
        self.unread |= {name for name in header if re.match("(?i)(?=.*cache).*tokens", name) and not self._rank(name)}
        spelled = " ".join(_letters(names[role][0]) for role in ("prompt", "cached", "cache_written") if role in names)
        if "cached" not in self._asked and "total" not in names and "genai" not in spelled:
            self.cache_is_apart |= bool(
                re.search("input(tokens)? .*(cache(read|creation|write)|usagedetails)", spelled)
            )
        return names


def parse_columns(text: str | None) -> dict[str, str]:
    """Reads ROLE=NAME pairs. An empty name says that no column has that role."""
    named = {}
    for pair in text.split(",") if text else ():
        spelled, is_pair, name = pair.partition("=")
        patterns = {role: "|".join([_letters(role), *each.split()]) for role, each in _SPELLINGS.items()}
        if not (is_pair and (roles := [role for role in patterns if re.fullmatch(patterns[role], _letters(spelled))])):
            raise UserError(f"--columns cannot read {pair!r}; it takes ROLE=NAME, for {', '.join(_SPELLINGS)}")
        named[roles[0]] = name.strip()
    return named


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _count(value: Any, name: str) -> int:
    text = str(value)
    if re.fullmatch(r"\d(\.\d+)?E\+?0?\d", text, re.IGNORECASE):
        text = f"{float(text):.6f}"
    match = _COUNT.fullmatch(text)
    if not match or (count := int(re.sub(r"\D", "", match[1]))) > _MOST_TOKENS:
        raise ValueError(f"{name} is {str(value)[:40]!r}; it must be a whole number")
    return count


def _seconds(value: Any) -> float:
    text = str(value)
    try:
        if re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", text, re.IGNORECASE):
            seconds = float(text.replace(",", "."))
        else:
            moment = datetime.fromisoformat(text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError(f"the time is {text[:40]!r}; it must be seconds, or ISO 8601 such as 2026-01-31 12:00:00.5")
    return seconds
