"""Traces as people save them, and how they become a policy's traffic."""

import json
import logging
import subprocess
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from partywall.cost.traces import Request, parse_layout, read_trace
from partywall.cost.traffic import cached_tokens, traffic_from
from partywall.errors import UserError
from partywall.gateway.process.logs import JsonFormatter
from tests.support.world import chat, policy, world

SAMPLES = Path(__file__).parents[1] / "data" / "traces"
TEAMS = ("clinic", "blog", "shop")
PLAIN = "time,tenant,prompt tokens,output tokens\n10,a,1200,30\n11.5,b,7,1\n"
BOTH = [Request(0, "a", 1200, 30), Request(1.5, "b", 7, 1)]


def saved(tmp_path, text, encoding="utf-8", name="trace.csv"):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8"),
        ("Requests,,,\nMarch, by team\n" + PLAIN.replace("1200", "1.2E+03") + "# End", "utf-8"),
        (PLAIN.replace("\n", "\r\n"), "utf-8-sig"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + PLAIN.replace(",", ";").replace("11.5", "11,5"), "cp1252"),
        ("# From March\n\n" + PLAIN.replace("1200", '"1,200"').replace(",7,", ", 7.0 ,") + ",,,\n", "utf-8"),
        (
            "Output_Tokens,Team,Note,Prompt-Tokens,Time\n1,b,x,7,2026-01-01T01:00:01.5+01:00\n30,a,,1200,2026-01-01",
            "utf-8",
        ),
    ],
)
def test_a_plain_trace_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read_trace(saved(tmp_path, text, encoding)).requests == BOTH


def as_lines(*rows):
    return "\n".join(map(json.dumps, rows))


ROWS = [
    {"startTime": 10, "team_id": "a", "prompt_tokens": 1200, "completion_tokens": 30},
    {"startTime": 11.5, "team_id": "b", "prompt_tokens": 7, "completion_tokens": 1},
]
ENVOY = [
    {"start_time": time, "team": team, "gen_ai.usage.input_tokens": str(prompt), "gen_ai.usage.output_tokens": output}
    for time, team, prompt, output in map(dict.values, ROWS)
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"data": ROWS, "total": 2, "page": 1}),
        json.dumps({"result": {"items": ROWS}, "errors": []}, indent=1),
        as_lines({"data": ROWS[:1]}, {"data": ROWS[1:]}),
        as_lines(*ENVOY),
        as_lines(*(row | {"messages": [{"role": "user"}], "cost_details": {"input": 0.1}} for row in ROWS)),
        'time,note,team,prompt,"output\ntokens"\n10,"one\n\n{""a"": 1}\n# b\n12,c,5,5",a,1200,30\n11.5,,b,7,1',
        f"time,note,team,prompt,output\n10,{'x' * 200_000},a,1200,30\n11.5,,b,7,1",
        'time,team,output,usage\n10,a,Hi,"{""input"":1200,""output"":30}"\n11.5,b,,"{""input"":7,""output"":1}"',
    ],
    ids=["wrapped", "wrapped twice", "pages", "Envoy", "lists", "line breaks", "a long cell", "JSON in a cell"],
)
def test_rows_are_found_however_they_are_wrapped(tmp_path, text):
    assert read_trace(saved(tmp_path, text)) == (BOTH, [])


def test_columns_are_named_by_dotted_paths_and_a_mistyped_one_is_refused(tmp_path):
    rows = [{"at": time, "who": {"org": team}, "n": {"in": a, "out": b}} for time, team, a, b in map(dict.values, ROWS)]
    path, named = saved(tmp_path, json.dumps({"data": rows})), "time=at,tenant=who.org,prompt=n.in,output=n.out"
    assert read_trace(path, parse_layout(named, None)).requests == BOTH
    with pytest.raises(UserError, match=r"no column is named n\.hit"):
        read_trace(path, parse_layout(f"{named},cached=n.hit", None))


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"status": "failure"}, "failed"),
        ({"response_code": 503}, "failed"),
        ({"status": {"code": 2}}, "failed"),
        ({"level": "ERROR"}, "failed"),
        ({"success": False}, "failed"),
        ({"error": {"message": "overloaded"}}, "failed"),
        ({"cache_hit": "True"}, "were answered from a proxy's cache"),
        ({"type": "AGENT"}, "are not calls of a model"),
        ({"completion_tokens": 0}, "have no output"),
        ({"prompt_tokens": "-"}, "have no token counts"),
        ({"id": "outer"}, "repeat or sum up other rows"),
        (ROWS[1] | {"id": "twice"}, "repeat or sum up other rows"),
    ],
)
def test_a_row_that_is_no_reply_of_an_engine_is_left_out_and_counted(tmp_path, cells, reason):
    good = {"response_code": 200, "error": "", "cache_hit": "False", "level": "DEFAULT", "success": True}
    rows = [ROWS[0] | good | {"id": "inner", "parent_span_id": "outer"}, ROWS[1] | {"id": "twice"}]
    trace = read_trace(saved(tmp_path, as_lines(*rows, ROWS[0] | {"startTime": 5} | cells)))
    assert trace == (BOTH, [f"1 rows {reason}, and were left out."])


@pytest.mark.parametrize(
    ("header", "rows", "columns"),
    [
        ("input_tokens,output_tokens,cache_read_input_tokens", ["1100,30,100", "7,1,0"], None),
        (
            "input_tokens,output_tokens,cache_read_input_tokens",
            ["1200,30,100", "7,1,0"],
            "cached=cache_read_input_tokens",
        ),
        ("input_tokens,output_tokens,cache_read_tokens,total_tokens", ["1200,30,100,1230", "7,1,0,8"], None),
        ("prompt_tokens,output_tokens,cached_tokens", ["1200,30,100", "7,1,"], None),
        ("prompt_tokens,output_tokens,cached_tokens", ["1100,30,100", "2,1,5"], None),
        ("gen_ai.usage.input_tokens,output,gen_ai.usage.cache_read.input_tokens", ["1200,30,100", "7,1,0"], None),
        ("prompt,output,cached_tokens,reasoning_tokens,total_tokens", ["1100,10,100,20,1230", "7,1,3,1,8"], None),
        ("prompt,output,total_tokens", ["1200,30,5", "7,1,5"], "total="),
    ],
    ids=["Anthropic", "told", "by the total", "OpenAI", "by another row", "OpenTelemetry", "buckets", "no check"],
)
def test_cache_columns_are_added_only_to_a_prompt_that_leaves_them_out(tmp_path, header, rows, columns):
    path = saved(tmp_path, f"time,{header}\n0,{rows[0]}\n1,{rows[1]}")
    trace = read_trace(path, parse_layout(columns, None))
    assert [each[2:4] for each in trace.requests] == [(1200, 30), (7, 1)]
    assert bool(trace.notes) == rows[0].startswith("1100")


def test_a_cache_column_that_is_not_understood_is_named(tmp_path):
    path = saved(tmp_path, "time,prompt,output,cache_5m_tokens\n0,3,1,900")
    assert "cache_5m_tokens was not read" in read_trace(path).notes[0]
    assert read_trace(path, parse_layout("cache_written=cache_5m_tokens", None)).requests[0].prompt == 903


def test_a_user_is_a_tenant_only_if_the_policy_has_one_of_that_name(tmp_path):
    path = saved(tmp_path, PLAIN.replace("tenant", "user_id"))
    assert [each.tenant for each in read_trace(path, tenants=["a"]).requests] == ["a", ""]


@pytest.mark.parametrize("columns", [["conversation"], ["cached_tokens"], ["conversation", "cached_tokens"]])
def test_a_follow_up_continues_its_own_session(tmp_path, columns):
    # Two sessions take turns. Then the first is compacted, and the other tenant uses the same name.
    turns = [("a", "x", 4096, 0), ("a", "y", 8192, 0), ("a", "x", 5120, 4096), ("a", "y", 9000, 8208)]
    turns += [("a", "x", 2048, 0), ("b", "y", 9500, 0)]
    lines = [
        {"time": "2026-01-01", "level": "debug", "event": "request", "tenant": tenant, "outcome": "ok", "arrived": n}
        | {"seconds": 0.5, "prompt_tokens": prompt, "output_tokens": 20}
        | {column: {"conversation": name, "cached_tokens": cached}[column] for column in columns}
        for n, (tenant, name, prompt, cached) in enumerate(turns)
    ]
    requests = traffic_from([str(saved(tmp_path, as_lines(*lines)))], ["a", "b"], None, None).requests
    assert list(cached_tokens(requests)) == [0, 0, 4096, 8192, 0, 0]
    sessions = [each.session for each in requests]
    assert sessions[:2] == sessions[2:4] and len(set(sessions)) == 4


def test_a_cached_opening_is_shared_and_makes_no_session(tmp_path):
    path = saved(tmp_path, "time,prompt,output,cached_tokens\n" + "".join(f"{n},3000,9,1024\n" for n in range(3)))
    requests = read_trace(path).requests
    assert list(cached_tokens(requests)) == [0, 1024, 1024] and len({each.session for each in requests}) == 3


def test_azures_format(tmp_path):
    text = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-02-29 23:59:59.5000000,9,2\n2024-03-01 00:00:01.0000000,4,3"
    assert read_trace(saved(tmp_path, text)).requests == [Request(0, "", 9, 2), Request(1.5, "", 4, 3)]


def test_mooncakes_format_keeps_its_prefixes_and_spreads_its_coarse_times(tmp_path):
    lines = [
        {"timestamp": n // 3 * 3000, "input_length": 600, "output_length": 5, "hash_ids": [0, n]} for n in range(6)
    ]
    requests = read_trace(saved(tmp_path, "\n".join(map(json.dumps, lines)))).requests
    assert [(request.time, request.prefix) for request in requests] == [(n, (0, n)) for n in range(6)]


async def test_the_access_log_is_a_trace_and_holds_no_text(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "partywall")
    async with world(policy()) as w:
        first = await w.send("victim", chat("a private word", max_tokens=7))
        second = await w.send("prober", chat(stream=True))
        await w.send("prober", chat(max_tokens=0))
    log = "\n".join(map(JsonFormatter().format, caplog.records))
    trace = read_trace(saved(tmp_path, log))
    assert [request[1:4:2] for request in trace.requests] == [("victim", 7), ("prober", 4)]
    assert "have no token counts" in trace.notes[0]
    assert trace.requests[0].prompt == first.json["usage"]["prompt_tokens"] and "private" not in log
    assert trace.requests[1].time == pytest.approx(second.sent - first.sent, abs=0.001)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN + "12,a,many,3", "line 4: prompt tokens is 'many'"),
        (PLAIN + "12,a,-5,3", "line 4: prompt tokens is '-5'"),
        (PLAIN + "12,a,1.200,3", "line 4: prompt tokens is '1.200'"),
        (PLAIN + "12,a,1,200,3", "line 4: it has 5 cells"),
        (PLAIN + "#DIV/0!,a,5,3", "line 4: the time is '#DIV/0!'"),
        (PLAIN + "12,a,5", "line 4: it has 3 cells"),
        (PLAIN + "01/02/2026,a,5,3", "line 4: the time is '01/02/2026'"),
        (PLAIN + "1e12,a,5,3", "400 days"),
        (PLAIN.replace("output tokens", "tokens"), "no column is named output"),
        (PLAIN.replace("tenant", "timestamp"), "line 2: time and timestamp could each be time"),
        ('time,prompt,output,note\n1,5,5,"a\nb"\n2,5,5,"never closed\n3,5,5,c', "line 4: unexpected end"),
        ("time,prompt,output,total_tokens\n1,5,5,10\n2,5,5,900", "line 3: .* add up to 10, but total_tokens is 900"),
        ("time,prompt,output,num_model_requests\n1,5,5,40", "line 2: it sums up 40 requests"),
        ("time,prompt,output,status\n1,5,5,500", "has no requests. 1 rows failed"),
        ('{"prompt": 5, "output": 5}\n{"time": 1, "prompt": 5, "output": 5}', "line 1: the time is ''"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [1e999]}', "line 1: cannot convert"),
        (PLAIN.partition("\n")[0], "has no requests"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"timestamp": 1, "inp', "line 2: not valid JSON"),
        ('{"timestamp": 0, "input_length": 1}', "no column is named output; name the file's own"),
    ],
)
def test_a_trace_that_cannot_be_read_gets_its_line_and_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read_trace(saved(tmp_path, text))


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_one_workload_reads_the_same_in_each_real_format(name):
    plain, other = (read_trace(SAMPLES / each, tenants=TEAMS).requests for each in ("plain.csv", name))
    assert sorted(each[2:4] for each in other) == sorted(each[2:4] for each in plain)
    assert other[-1].time == pytest.approx(plain[-1].time, abs=1.5)
    if name.startswith(("litellm", "langfuse", "cache")):
        assert [each.tenant for each in other] == [each.tenant for each in plain]
    assert all(len(each.prefix) <= each.prompt // 512 + 1 for each in other)


@pytest.mark.parametrize(("start", "unit", "given"), [(1.7e12, 1e3, None), (1.7e18, 1e9, None), (0, 1e3, "ms")])
def test_any_table_is_read_by_its_columns_and_its_unit(tmp_path, start, unit, given):
    path = saved(tmp_path, f"at,who,a,b\n{start:.0f},a,1200,30\n{start + 1.5 * unit:.0f},b,7,1\n")
    requests = read_trace(path, parse_layout("time=at,tenant=who,prompt=a,output=b", given)).requests
    assert [each._replace(time=round(each.time, 4)) for each in requests] == BOTH
    with pytest.raises(UserError, match="--columns time=NAME"):
        read_trace(path)


def test_unknown_tenants_and_requests_beyond_the_context_are_counted_and_named(tmp_path):
    path = saved(tmp_path, PLAIN + "12,stranger,5,5\n13,stranger,5,5\n")
    traffic = traffic_from([str(path)], ["a", "b"], 1000, None)
    assert traffic.requests == BOTH[1:]
    assert "2 of stranger" in traffic.notes[1] and "1,000 tokens: 1 requests (1 of a)" in traffic.notes[2]
    assert "4 requests in 3 s, or 1.33 a second. Tenants: 4 requests (2 of stranger" in traffic.notes[0]
    with pytest.raises(UserError, match="no tenant named c"):
        traffic_from([f"c={path}"], ["a", "b"], None, None)


def test_a_trace_with_no_tenant_is_dealt_among_those_that_have_none_and_scales_without_changing_its_span(tmp_path):
    path = saved(tmp_path, "time,prompt,output\n" + "".join(f"{n},5,5\n" for n in range(900)))
    traffic = traffic_from([f"a={path}", str(path)], ["a", "b", "c", "d"], None, None)
    counts = Counter(request.tenant for request in traffic.requests)
    assert counts.pop("a") == 900 and counts.total() == 900 and min(counts[name] for name in "bcd") > 250
    for load in (0.25, 1, 2.5):
        assert len(traffic.at(load)) == pytest.approx(1800 * load, rel=0.1) and 890 < traffic.at(load)[-1].time <= 899


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_memory_follows_the_window_and_not_the_file(tmp_path, order):
    def peak_bytes(rows):
        path = saved(tmp_path, "time,prompt,output\n" + "".join(f"{n},5,5\n" for n in range(rows)[::order]))
        tracemalloc.start()
        trace = read_trace(path, seconds=60)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [each.time for each in trace.requests] == list(range(61))
        assert trace.notes == [f"{rows - 61:,} rows come after --seconds, and were left out."]
        return peak

    assert peak_bytes(60_000) < 1.5 * peak_bytes(15_000)


def test_an_endless_pipe_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("partywall.cost.traces._MOST_REQUESTS", 1000)
    with subprocess.Popen(["sh", "-c", "echo time,prompt,output; exec yes 1,5,5"], stdout=subprocess.PIPE) as writer:
        with pytest.raises(UserError, match="has over 1,000 requests"):
            read_trace(Path(f"/dev/fd/{writer.stdout.fileno()}"), seconds=60)
        writer.kill()
