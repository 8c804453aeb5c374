"""Traces as people save them, and how they become a policy's traffic."""

import json
import logging
import subprocess
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from partywall.cost.traces import Request, parse_layout, read_trace
from partywall.cost.traffic import traffic_from
from partywall.errors import UserError
from partywall.gateway.process.logs import JsonFormatter
from tests.support.world import chat, policy, world

SAMPLES = Path(__file__).parents[1] / "data" / "traces"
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
    assert [request[1:4:2] for request in trace.requests] == [("victim", 7), ("prober", 4)] and trace.uncounted == 1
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
        (PLAIN.replace("output tokens", "tokens"), "line 1: no column is named output tokens"),
        (PLAIN.replace("tenant", "timestamp"), "line 1: time and timestamp could each be time"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [1e999]}', "line 1: cannot convert"),
        (PLAIN.partition("\n")[0], "has no requests"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"timestamp": 1, "inp', "line 2: not valid JSON"),
        ('{"timestamp": 0, "input_length": 1}', "line 1: no column is named output tokens; name the file's own"),
    ],
)
def test_a_trace_that_cannot_be_read_gets_its_line_and_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read_trace(saved(tmp_path, text))


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_one_workload_reads_the_same_in_each_real_format(name):
    plain, other = (read_trace(SAMPLES / each).requests for each in ("plain.csv", name))
    assert sorted(each[2:4] for each in other) == sorted(each[2:4] for each in plain)
    assert other[-1].time == pytest.approx(plain[-1].time, abs=1.5)
    assert "litellm" not in name or [each.tenant for each in other] == [each.tenant for each in plain]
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
        assert [each.time for each in trace.requests] == list(range(61)) and trace.later == rows - 61
        return peak

    assert peak_bytes(60_000) < 1.5 * peak_bytes(15_000)


def test_an_endless_pipe_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("partywall.cost.traces._MOST_REQUESTS", 1000)
    with subprocess.Popen(["sh", "-c", "echo time,prompt,output; exec yes 1,5,5"], stdout=subprocess.PIPE) as writer:
        with pytest.raises(UserError, match="has over 1,000 requests"):
            read_trace(Path(f"/dev/fd/{writer.stdout.fileno()}"), seconds=60)
        writer.kill()
