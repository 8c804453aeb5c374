"""Leaks that need no statistics: routes that show shared state, and the victim's words in a reply."""

import re
from collections.abc import Iterable

from partywall.audit.record.trials import OpenRoute, Surface
from partywall.audit.target.caller import Caller, TimedCall
from partywall.audit.target.endpoint import LONGEST_WAIT, RejectedError, Target
from partywall.net.clock import now
from partywall.net.response import NetworkError

# These GETs change nothing. SGLang's /health runs a generation, so it is not here.
_ROUTES = {
    "/metrics": "load, queue lengths and cache hit counts",
    "/slots": "what each slot is doing",
    "/props": "the server's settings",
    "/lora-adapters": "which adapters are loaded",
    "/load": "the number of requests in flight",
    "/v1/loads": "running and waiting requests, and the cache hit rate",
    "/server_info": "every setting, which on SGLang includes the API keys",
    "/get_server_info": "every setting, which on SGLang includes the API keys",
    "/kv_event_sources": "where cache events are published",
    "/api/ps": "which models are loaded",
}
_POST_ONLY = {"/invocations": "full completions, outside the API key check"}
_RUN_OF_WORDS = 8
_ECHO_ROUNDS = 3
_ECHO_TOKENS = 32


def echoes(victim_calls: Iterable[TimedCall], own_calls: Iterable[TimedCall], replies: Iterable[str]) -> bool:
    """Returns whether a run of words that the victim sent, and the prober did not, is in the prober's replies."""
    words = re.findall(r"[a-z]+", " ".join(replies))
    if not (heard := [" ".join(words[i : i + _RUN_OF_WORDS]) for i in range(len(words) - _RUN_OF_WORDS + 1)]):
        return False
    victims, own = (str([call.body for call in calls]).replace("\\n\\n", " ") for calls in (victim_calls, own_calls))
    return any(run in victims and run not in own for run in heard)


async def _answer(caller: Caller, path: str, give_up_at: float) -> tuple[int, str]:
    try:
        # A route behind a rate limit is still open.
        response, body = await caller.get_patiently(path, (429,), give_up_at)
    except (NetworkError, TimeoutError):
        return 0, ""
    # A web page here is a catch-all route, not the engine.
    return 0 if "html" in response.headers.get("content-type", "") else response.status, body.decode(errors="replace")


async def check_surface(target: Target, keyless: Caller) -> Surface:
    route = target.route
    planted, probes, replies = [], [], []
    try:
        await target.try_route(route)
        for _ in range(_ECHO_ROUNDS):
            planted.append(target.call(route, target.text(48)))
            await target.must_serve("victim", planted[-1])
            probes.append(target.call(route, target.text(4), _ECHO_TOKENS))
            replies.append((await target.must_serve("prober", probes[-1])).text)
    except RejectedError:
        pass  # A server that generates nothing echoes nothing; the trials keep looking in any case.
    open_routes, give_up_at = [], now() + LONGEST_WAIT
    for path, shows in (_ROUTES | _POST_ONLY).items():
        reached = 405 if path in _POST_ONLY else 200
        for caller in (keyless, target.callers["prober"]):
            status, text = await _answer(caller, path, give_up_at)
            if status == reached:
                open_routes.append(OpenRoute(path, shows, needs_key=caller is not keyless))
                replies.append(text)
                break
    return Surface(open_routes, echoes(planted, probes, replies))
