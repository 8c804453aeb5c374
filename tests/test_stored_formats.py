"""Files of format 1, from an audit of llama.cpp with caching off. Every later release must open them whole."""

from pathlib import Path

from partywall.audit.recordings import open_recording
from partywall.audit.verdict import judge
from partywall.report.files import read_report

FOLDER = Path(__file__).parent / "data/format-1"


def test_format_1_opens_to_the_verdict_that_it_was_stored_with():
    (stored,), (judged,) = read_report(FOLDER).channels, judge(open_recording(FOLDER / "trials.jsonl")).channels
    assert (stored.verdict, stored.trials, stored.controls) == (judged.verdict, judged.trials, judged.controls)
    assert (stored.verdict, stored.trials) == ("inconclusive", 40)
