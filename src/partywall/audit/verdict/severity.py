"""How much a finding matters. It follows from what is given away, never from the number of bits."""

from collections.abc import Iterable

from partywall.audit.record.trials import OpenRoute, Run
from partywall.audit.verdict.findings import ChannelFinding, Severity

SCALE: dict[Severity, str] = {
    "critical": "another tenant's text, or the API keys, can be read directly",
    "high": "something about the content of another tenant's requests leaks, or the key check can be bypassed",
    "medium": "another tenant's activity or load shows, but not its content",
    "low": "the server's configuration shows",
    "unknown": "the test gave no answer about the server",
    "none": "nothing was detected",
}
"""The scale is ordered worst first."""

_ABOUT_CONTENT = {
    "cache",
    "grammar",
    "draft-pool",
    "speculation",
    "token-length",
    "ordering/cache",
    "eviction/lower-tier",
}
_SETTINGS_WITH_KEYS = {"/server_info", "/get_server_info"}
_ENGINES_THAT_HIDE_KEYS = {"vllm", "llama.cpp", "ollama"}
_ROUTES: dict[str, Severity] = {"/invocations": "high", "/props": "low", "/lora-adapters": "low", "/api/ps": "low"}


def rank(severity: Severity) -> int:
    return list(SCALE).index(severity)


def worst(severities: Iterable[Severity]) -> Severity:
    found: Severity = min(severities, key=rank, default="none")
    return found


def of_channel(finding: ChannelFinding, run: Run) -> Severity:
    if finding.verdict == "inconclusive" or run.settings.sham:
        return "unknown"
    if finding.verdict == "none_detected":
        return "none"
    return "high" if {finding.channel, finding.name} & _ABOUT_CONTENT else "medium"


def of_route(route: OpenRoute, run: Run) -> Severity:
    if route.path in _SETTINGS_WITH_KEYS:
        return "low" if run.engine in _ENGINES_THAT_HIDE_KEYS else "critical"
    return _ROUTES.get(route.path, "medium")
