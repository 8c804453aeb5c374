"""How far a run's verdicts reach, and what it left untested."""

from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import ChannelFinding, Report

# These leak only between requests that run on one engine. A cache may be shared between several.
_NEED_ONE_ENGINE = {"batching", "arrival", "priority", "ordering"}
_BEHIND_A_FLAG = {
    "eviction": "A cache tier that takes what the first evicts. That needs a flood: pass `--channels eviction`.",
    "priority": "A prober near the server's limit. That fills the server: pass `--channels priority`.",
}


def covers_two_keys_only(finding: ChannelFinding, report: Report) -> bool:
    run = report.run
    if finding.verdict != "none_detected" or finding.observer != "co-tenant":
        return False
    if run.same_credentials or run.settings.sham:
        return False  # No pair of keys was tested, which the report says instead.
    if finding.variant.endswith("peer"):
        return True  # The other experiments never use the peer's key.
    return not any(other.verdict == "leak" and other.channel in _NEED_ONE_ENGINE for other in report.channels)


def limits(report: Report) -> list[str]:
    """A sentence for each thing that was not tested."""
    run = report.run
    if run.imported:
        return [*run.unread, "Anything that the recording does not hold: no server was contacted."]
    if run.settings.sham:
        return ["The server: a sham run tests only the machine that runs the audit."]
    untested = list(run.unread)
    if run.same_credentials:
        untested.append("Isolation between tenants: both roles had the same credentials.")
    if any(finding.these_keys_only for finding in report.channels):
        untested.append("Other pairs of keys, which may share an engine even if these two do not.")
    if report.not_tested:
        untested.append(f"Channels that did not run: {phrases.listed(map(_explained, report.not_tested))}.")
    if unfinished := [finding.name for finding in report.channels if finding.verdict == "inconclusive"]:
        untested.append(f"Planned, but left without an answer: {phrases.listed(unfinished)}.")
    if report.open_routes is None:
        untested.append("Routes that show shared state.")
    return [
        *untested,
        *_shapes(report),
        _replicas(report),
        f"Other models, prompt sizes and loads than this run's, and other APIs than {_apis(report)}.",
        "Caches for images, cache tiers that only longer prompts reach, and hardware channels below the engine.",
    ]


def _shapes(report: Report) -> list[str]:
    channels = report.run.settings.channels
    if not report.run.screens:
        return ["Other shapes of request, such as a system message or a long reply: no screen ran."]
    untested = [f"The shape {each.name}. {each.ruled_out}" for each in report.shapes if each.state == "not_tried"]
    return untested + [sentence for channel, sentence in _BEHIND_A_FLAG.items() if channel not in channels]


def _explained(channel: str) -> str:
    return f"{channel} ({phrases.TOPICS[channel]})" if channel in phrases.TOPICS else channel


def _apis(report: Report) -> str:
    names = dict.fromkeys(name for pair in report.run.settings.routes for name in pair.split(":"))
    return phrases.listed(names or ["chat"])


def _replicas(report: Report) -> str:
    sentence = "Replicas that the audit's requests did not reach."
    if any(finding.copies > 1 for finding in report.channels):
        return f"{sentence} It allowed for up to {report.run.settings.max_replicas} behind one URL."
    return sentence
