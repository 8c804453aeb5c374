import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from partywall.audit.record.recordings import open_recording
from partywall.audit.verdict.findings import EXIT_STATUS
from partywall.audit.verdict.judging import judge
from partywall.errors import UserError
from partywall.sim.app import SimApp
from tests.support.auditing import record_audit
from tests.support.virtual import run

PLAIN = "secret,latency\n1,0.5\n0,1250.25\n1,\n"


def opened(tmp_path, content, ignore=()):
    path = tmp_path / "recording"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_recording(path, ignore)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        "sep=;\nsecret;latency\nhit;0,5\nMISS;1.250,25\nhit;n/a\n",
        'Run 7\n\n Secret , latency ,note,\n1.0, 500 ms,été\n\n0.0,"1,250.25 s",b\n1,NA,c\nTotal,1250.75\n'.encode(
            "cp1252"
        ),
        "timestamp\tsecret\tlatency\n2026-01-03T00:00\t1\t\n2026-01-01T00:00\t1\t0.5\n2026-01-02T00:00\t0\t1250.25\n",
    ],
)
def test_csv_as_people_save_it(tmp_path, content):
    trials = opened(tmp_path, content).trials["recording"]
    assert [(trial.secret, trial.observation) for trial in trials] == [
        (1, {"latency": 0.5}),
        (0, {"latency": 1250.25}),
        (1, {"latency": None}),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (b"PK\x03\x04", "workbook"),
        ("a,b\n1,2\n", "column named secret"),
        ("secret,t\n1,2\n2,3\n", "line 3: the secret is '2'"),
        ("secret,t\n1,2\n0,3\n1,fast\n", "line 4: 'fast'"),
        ("secret,t,u\n1,2,1\n0,slow,1\n1,slow,1\n", "line 3: 'slow'"),
        ("secret,t\n1,2\n0,1,5\n", "line 3 has more cells"),
        ('secret,t\n1,"1,250"\n0,900\n', "ambiguous"),
        ("secret,t\n1,1.250\n0,900\n", "line 2.*ambiguous"),
        ("secret,t\n1,900 ms\n0,900\n", "line 3: '900' in 't' is unlike '900 ms'"),
        ("secret,t\n1,5\n0,5%\n", "line 3: '5%'"),
        ("secret,t\n1,0:00:01\n0,01:30\n", "line 3: '01:30'"),
        ("secret,t\n1,2\n0,1e999\n", "line 3: '1e999'"),
        ("secret,t\n,timeout\n1,2\n0,3\n", "line 2: the secret is ''"),
        ('secret,t,n\n1,2,\n0,3,"\n1,4,"\n0,5,\n', "line 3: a quotation mark"),
        ('n,t,secret\na,2,1\nb,3,0\n"c,4,1\nd,5,0\n', "line 4: a quotation mark"),
        ('{"cache_hit": [], "cache_miss": [], "cache_hit": []}', "'cache_hit' is given twice"),
        ("secret,t\n1,2\n1,3\n", "same secret"),
        ("secret,t\n1,a\n0,b\n", "holds numbers"),
        ('{"cache_hit": 3}', "Gu et al"),
        ('# saved\n{"type": "run"}\n', "line 1: JSON is malformed"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        opened(tmp_path, content)


def test_cold_then_warm_is_inconclusive_however_clear(tmp_path):
    rows = "".join(f"{int(i >= 100)},{i}\n" for i in range(200))
    assert judge(opened(tmp_path, "secret,t\n" + rows)).verdict == "inconclusive"


@pytest.mark.parametrize(("saving", "verdict"), [(1, "leak"), (0, "none_detected")])
def test_the_format_of_gu_et_al(tmp_path, saving, verdict):
    rng = random.Random(0)
    arms = {
        arm: [
            {"client_time": rng.gauss(mean, 0.3), "server_time": None, "sent_timestamp": rng.random()}
            for _ in range(250)
        ]
        for arm, mean in (("cache_hit", 2 - saving), ("cache_miss", 2))
    }
    assert judge(opened(tmp_path, json.dumps(arms))).verdict == verdict


@pytest.fixture(scope="module")
def recorded():
    record, file = run(record_audit(SimApp(), "cache", max_trials=40)), io.BytesIO()
    record.write_to(file)
    return record, file.getvalue()


def test_trials_read_back_to_the_same_report(tmp_path, recorded):
    assert judge(opened(tmp_path, recorded[1])) == judge(recorded[0])


def test_a_crash_in_mid_line_loses_only_that_line(tmp_path, recorded):
    lines = recorded[1].splitlines(keepends=True)
    record = opened(tmp_path, b"".join(lines[:12]) + lines[12][:30])
    assert len(record.trials["cache"]) == 10
    assert [sentence[:7] for sentence in record.run.unread] == ["Line 13"]


def test_dropped_trials_and_newer_formats_are_refused(tmp_path, recorded):
    lines = recorded[1].splitlines(keepends=True)
    with pytest.raises(UserError, match="trial 3 is missing"):
        opened(tmp_path, b"".join(lines[:5] + lines[6:]))
    with pytest.raises(UserError, match="format 2"):
        opened(tmp_path, recorded[1].replace(b'"format":1', b'"format":2'))


@pytest.mark.parametrize("failure", ["#N/A", "timed out"])
def test_failures_in_one_arm_are_kept_and_give_it_away(tmp_path, failure):
    rng = random.Random(0)
    rows = [f"{failure if secret else rng.random()},{secret}\n" for secret in rng.choices((0, 1), k=200)]
    (finding,) = judge(opened(tmp_path, "latency,secret\n" + "".join(rows))).channels
    assert (finding.verdict, finding.trials) == ("leak", 200)


def values(record, name="t"):
    return [trial.observation[name] for trial in record.trials["recording"]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("True", "FALSE"), [1, 0]),
        (("no", "yes"), [0, 1]),
        (("hit", "miss"), [1, 0]),
        (("0:00:01.147665", "0:01:00"), [1.147665, 60]),
        (("0 days 00:00:01.5", "NaT"), [1.5, None]),
        (("1 day, 0:00:01", "PT0.25S"), [86401, 0.25]),
        (("P0DT0H0M2S", "250 ms"), [2, 0.25]),
    ],
)
def test_yes_no_and_durations_are_read(tmp_path, cells, expected):
    record = opened(tmp_path, "secret;t\n1;{}\n0;{}\n".format(*cells))
    assert (values(record), record.run.unread) == (expected, [])


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("secret,t,tier\n1,2,warm\n0,3,cold\n", "'tier'"),
        ("secret,t,fault\n1,2,timeout\n0,3,\n", "'fault'"),
        ("secret,t,\n1,2,warm\n0,3,cold\n", "'column 3'"),
        ("secret,t,timestamp\n1,2,01/02/2026\n0,3,01/01/2026\n", "'timestamp' cannot order"),
        ("secret,t,trial\n1,2,\n0,3,1\n", "'trial' cannot order"),
        ("secret,t\n1,2\nconnection lost\n0,3\n", "Line 3"),
        ("secret,t\n1,2\nTotal,2\n0,3\n", "Line 3"),
        ("secret,t\n1,2\n0,3\n# 1,99\n", "Line 4"),
        ("1,99\nsecret,t\n1,2\n0,3\n", "Line 1"),
        ("secret,t\nhit,2\nmiss,3\nmi", "Line 4"),
    ],
)
def test_what_is_left_out_and_could_matter_is_unread(tmp_path, content, named):
    record = opened(tmp_path, content)
    (sentence,) = record.run.unread
    assert named in sentence
    assert values(record) == [2, 3]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("Run 7\nsecret,t\n1,2\n0,3\n", "Line 1"),
        ("secret,t\n,ms\n1,2\n0,3\n", "Line 2"),
        ("secret,t\n1,2\n0,3\nTotal,1\n", "Line 4"),
        ("secret,t\n1,2\n0,3\n# 2 trials\n", "Line 4"),
        ("secret,t,u\n1,2,5\n0,3\n", "cut short: 1, from line 3"),
        ("id,secret,t\na,1,2\nb,0,3\n", "'id'"),
        (",secret,t\n0,1,2\n1,0,3\n", "'column 1'"),
    ],
)
def test_what_is_left_out_and_is_no_trial_is_noted(tmp_path, content, named):
    record = opened(tmp_path, content)
    (note,) = record.run.notes[1:]
    assert named in note
    assert (values(record), record.run.unread) == ([2, 3], [])


def test_an_unnamed_column_of_measurements_is_judged(tmp_path):
    assert values(opened(tmp_path, ",secret,t\n70,1,2\n90,0,3\n"), "column 1") == [70, 90]


def test_an_ignored_note_may_span_lines(tmp_path):
    content = 'secret,t,note\n1,2,"retried\n1, then gave up"\n0,3,\n'
    record = opened(tmp_path, content, ["note"])
    assert (values(record), record.run.unread) == ([2, 3], [])
    assert "'note' was left out by --ignore" in record.run.notes[1]
    with pytest.raises(UserError, match="cannot ignore 'notes'"):
        opened(tmp_path, content, ["notes"])


def test_a_text_column_forbids_a_pass_until_it_is_ignored(tmp_path):
    rng, path = random.Random(0), tmp_path / "trials.csv"
    path.write_text("secret,t,a,b\n" + "".join(f"{rng.randrange(2)},{rng.random()},x,y\n" for _ in range(600)))
    command = [Path(sys.executable).with_name("partywall"), "analyze", path, "--ignore", "a"]
    assert subprocess.run(command, capture_output=True).returncode == EXIT_STATUS["inconclusive"]
    assert subprocess.run([*command, "--ignore", "b"], capture_output=True).returncode == 0


def test_an_import_keeps_its_resolution_and_unread_when_saved(tmp_path):
    record, file = opened(tmp_path, "secret,cache_hit,tier\n1,yes,a\n0,no,b\n"), io.BytesIO()
    record.write_to(file)
    again = opened(tmp_path, file.getvalue())
    assert (again.run.settings.resolution, len(again.run.unread)) == (0.35, 1)
    assert values(again, "cache_hit") == [1, 0]


def test_an_observation_that_its_experiment_does_not_list_is_refused(tmp_path, recorded):
    with pytest.raises(UserError, match="line 3: 'extra' would not be judged"):
        opened(tmp_path, recorded[1].replace(b'"observation":{', b'"observation":{"extra":1,'))


@pytest.mark.parametrize(
    ("field", "part", "named"),
    [
        ({"cached": 5}, {}, "'cached'"),
        ({}, {"cache_hit_2": []}, "'cache_hit_2'"),
        ({}, {"config": {"n_samples": 2}}, "Probes are missing"),
    ],
)
def test_what_the_format_of_gu_et_al_does_not_cover_is_unread(tmp_path, field, part, named):
    probe = {"client_time": 1, "sent_timestamp": 1, "n_prompt_tokens": 9}
    content = json.dumps({"cache_hit": [probe | field], "cache_miss": [probe], **part})
    (sentence,) = opened(tmp_path, content).run.unread
    assert named in sentence
    if field:
        assert opened(tmp_path, content, field).run.unread == []
