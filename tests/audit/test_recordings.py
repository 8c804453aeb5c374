import io
import json
import random

import pytest

from partywall.audit.recordings import open_recording
from partywall.audit.verdict import judge
from partywall.errors import UserError
from partywall.sim.app import SimApp
from tests.support.auditing import record_audit
from tests.support.virtual import run

PLAIN = "secret,latency\n1,0.5\n0,1250.25\n1,\n"


def opened(tmp_path, content):
    path = tmp_path / "recording"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_recording(path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        "sep=;\nsecret;latency\nhit;0,5\nMISS;1.250,25\nhit;n/a\n",
        'Run 7\n\n Secret , latency ,note,\n1.0, 500 ms,été\n\n0.0,"1,250.25",b\n1,NA,c\nTotal,1250.75\n'.encode(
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
        ("secret,t\n1,2\n1,3\n", "same secret"),
        ("secret,t\n1,a\n0,b\n", "holds numbers"),
        ('{"cache_hit": 3}', "Gu et al"),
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
    assert len(opened(tmp_path, b"".join(lines[:12]) + lines[12][:30]).trials["cache"]) == 10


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
