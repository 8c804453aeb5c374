"""How far a run's verdicts reach, and what it left untested."""

from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import ChannelFinding, Report

# These channels leak only between requests that run on one engine. A cache may be shared between several.
_NEED_ONE_ENGINE = {"batching", "arrival", "priority", "ordering", "numerics"}
_BEHIND_A_FLAG = {
    "eviction": "A second cache tier. Testing it floods the cache: pass `--channels eviction`.",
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


def reach(report: Report) -> str:
    """Say in one sentence which shapes the verdict covers, and what the server offered beyond those."""
    if report.run.imported:
        return "That bound covers only the columns that were given."
    untried = [each.name for each in report.shapes if each.state == "not_tried" and each.name not in _planned(report)]
    covers = "The bounds are for one plain shape of request"
    if screened := sum(each.state == "screened" for each in report.shapes):
        covers += f", and {phrases.counted(screened, 'brief screen')} found no clear leak"
    if (offered := report.offered) and offered.routes:
        sent = _sent(report)
        routes, models, features = (
            sent.intersection(each) for each in (offered.routes, offered.models, offered.features)
        )
        kinds = (phrases.counted(len(models), "model"), phrases.counted(len(features), "feature"))
        covers = f"The verdict covers the {phrases.listed(sorted(routes))} {'route' + 's' * (len(routes) > 1)}, "
        covers += f"{kinds[0]} and {kinds[1]}, in screens that find a clear leak, with bounds for one plain shape"
    untried = _offered_and_not_sent(report) + untried
    return f"{covers}; " + (
        f"not tried: {phrases.some_of(untried)}." if untried else "nothing is claimed about others."
    )


def _planned(report: Report) -> list[str]:
    return report.offered.screens if report.offered else []


def _sent(report: Report) -> set[str]:
    plain = {"prompt", report.run.model or "", *report.run.settings.routes}
    return plain.union(*(screen.sent for screen in report.shapes))


def _offered_and_not_sent(report: Report) -> list[str]:
    if not (offered := report.offered):
        return []
    kinds, sent = {"route": offered.routes, "model": offered.models}, _sent(report)
    unsent = [f"the {kind} {name}" for kind, names in kinds.items() for name in names if name not in sent]
    return unsent + [f"the feature {name}" for name in offered.features if name not in sent] + offered.out_of_reach


def limits(report: Report) -> list[str]:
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
        untested.append(f"Channels that did not run in full: {phrases.listed(map(_explained, report.not_tested))}.")
    if unfinished := [finding.name for finding in report.channels if finding.verdict == "inconclusive"]:
        untested.append(f"Planned, but left without an answer: {phrases.listed(unfinished)}.")
    if report.open_routes is None:
        untested.append("Routes that show shared state.")
    if unsent := _offered_and_not_sent(report):
        untested.append(f"Offered by the server, and not tried: {phrases.listed(unsent)}.")
    if report.offered:
        others = "Videos, media at a URL, stored state, and fields that run code or choose a slot, a rank or a salt."
    else:
        others = f"Other models and features than this run's, and other APIs than {_apis(report)}."
    return [
        *untested,
        *_shapes(report),
        _replicas(report),
        others,
        "Longer prompts and other loads than this run's, and hardware channels below the engine.",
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
