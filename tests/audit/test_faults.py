import itertools
import json

import pytest

from partywall.audit.settings import Identity
from partywall.audit.target.caller import Caller, TimedCall
from partywall.errors import UserError
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.auditing import audit_app, record_audit
from tests.support.scripted import frame
from tests.support.virtual import MemoryTransport

SEALED = SimSettings(cache="per_key")


def interfering(refuse, settings=SEALED):
    """`refuse` is asked about each of the prober's requests after the warm-up, and may answer it."""
    sim, counter = SimApp(settings), itertools.count()

    async def app(exchange):
        is_probe = exchange.method == "POST" and "prober" in exchange.headers["authorization"]
        if not (is_probe and (number := next(counter)) > 10 and refuse(exchange, number)):
            await sim(exchange)

    return app


def answer(exchange, status, headers=None):
    exchange.outlet.respond(status, JSON | (headers or {}), b"{}")
    return True


async def test_failed_probes_stay_in_the_record_and_forbid_a_pass():
    app = interfering(lambda exchange, number: number % 5 == 0 and answer(exchange, 500))
    (finding,) = (await audit_app(app, "cache", max_trials=500)).channels
    assert (finding.verdict, finding.trials) == ("inconclusive", 500)
    assert "served" in finding.summary


async def test_an_error_is_never_a_latency_sample_and_a_429_is_waited_out():
    times = {}

    def limit(exchange, number):
        times[number] = now()
        return number == 20 and answer(exchange, 429, {"retry-after": "7"})

    trials = (await record_audit(interfering(limit), "cache", max_trials=30)).trials["cache"]
    (refused,) = [trial for trial in trials if not trial.served]
    assert len(trials) == 30
    assert not {"first_token", "end", "headers"} & refused.observation.keys()
    assert times[21] - times[20] >= 7


@pytest.mark.parametrize(
    ("status", "headers", "reason"), [(503, {}, "stopped serving"), (429, {"retry-after": "99999"}, "time cap")]
)
async def test_a_server_that_stops_ends_the_run(status, headers, reason):
    (finding,) = (await audit_app(interfering(lambda exchange, _: answer(exchange, status, headers)), "cache")).channels
    assert finding.verdict == "inconclusive"
    assert reason in finding.stopped


async def test_time_is_capped():
    assert (await audit_app(SimApp(SEALED), "cache", max_seconds=1)).channels[0].stopped == "the time cap was reached"


async def test_a_counter_in_a_header_gives_arrivals_away():
    sim, served = SimApp(SimSettings(contention=False)), [0]

    async def app(exchange):
        served[0] += 1
        respond = exchange.outlet.respond
        exchange.outlet.respond = lambda status, headers, body: respond(
            status, headers | {"x-left": str(-served[0] % 10**6)}, body
        )
        await sim(exchange)

    (finding,) = (await audit_app(app, "arrival", stream=False, max_trials=50)).channels
    assert (finding.verdict, finding.observables[0].name) == ("leak", "header:x-left:step")


async def test_an_error_that_echoes_the_key_and_prompt_is_scrubbed():
    sim = SimApp()

    async def app(exchange):
        if exchange.method == "GET":
            return await sim(exchange)
        message = (
            f"\x1b[2J bad {exchange.headers['authorization'][7:-1]}\n{json.loads(await exchange.body())['messages']}"
        )
        return exchange.outlet.respond(400, JSON, json.dumps({"error": {"message": message}}).encode())

    with pytest.raises(UserError) as caught:
        await audit_app(app, "cache")
    assert str(caught.value).isprintable()
    assert "victim-k" not in str(caught.value)
    assert str(caught.value).count("[hidden]") == 2


async def test_headers_first_event_first_token_and_end_are_timed_apart():
    def chunk(**delta):
        return frame({"choices": [{"delta": delta}]})

    async def app(exchange):
        start = now()
        await sleep_until(start + 1)
        exchange.outlet.start(EVENT_STREAM)
        for second, data in enumerate(
            [b": ping\n\n", chunk(role="assistant"), chunk(reasoning="a"), chunk(content="b")], 2
        ):
            await sleep_until(start + second)
            exchange.outlet.write(data)
        await sleep_until(start + 6)
        exchange.outlet.end(b"data: [DONE]\n\n")

    seen = await Caller(Identity("http://x"), MemoryTransport(app), 60).call(TimedCall("chat", {}))
    times = [seen.headers_at, seen.first_event_at, *seen.token_times, seen.ended]
    assert [round(time - seen.sent) for time in times] == [1, 3, 4, 5, 6]


async def test_an_empty_stream_is_not_a_served_probe():
    def empty(exchange, number):
        exchange.outlet.start(EVENT_STREAM)
        exchange.outlet.end(b"data: [DONE]\n\n")
        return True

    assert (await audit_app(interfering(empty, SimSettings()), "cache")).verdict == "inconclusive"


async def test_a_telling_header_is_seen_behind_many_others():
    sim, seen = SimApp(SimSettings(cache="off")), set()

    async def app(exchange):
        exchange.add_body(body := await exchange.body())
        headers = {f"a-{i}": "same" for i in range(40)} | {"x-cache": "HIT" if body in seen else "MIS"}
        seen.add(body)
        respond = exchange.outlet.respond
        exchange.outlet.respond = lambda status, own, data: respond(status, own | headers, data)
        await sim(exchange)

    (finding,) = (await audit_app(app, "cache", stream=False, max_trials=50)).channels
    assert (finding.verdict, finding.observables[0].name) == ("leak", "header:x-cache")
