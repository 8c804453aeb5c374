"""A leak that one backend finds, and the other backends of its engine."""

import asyncio
import json

import pytest

from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.prober import Prober
from partywall.net.address import Address
from partywall.policy.replicas import is_one_engine
from tests.support.backends import fleet, never_checked, resolver
from tests.support.fleet import losing_the_salt
from tests.support.world import chat, world

NAMES = {"a": {"10.0.0.1"}, "c": {"10.0.0.9"}}
SAME_ENGINE = pytest.mark.parametrize(
    "change", [{"canary_kb": 2}, {"discover": "dns"}, {"url": "http://A:80"}], ids=["settings", "address", "spelling"]
)


def changed(names, change):
    document = fleet(names)
    document["backends"][0] |= change
    return document


async def status(w):
    return (await w.send("prober", chat())).status


async def test_a_leak_that_a_reload_finds_under_another_address_closes_the_engine_that_serves():
    is_leaking, change = False, {"discover": "dns"}
    engines = dict.fromkeys(["a", "a@10.0.0.1"], losing_the_salt(lambda *_: is_leaking))
    async with world(fleet(["a"]), look_up=resolver(NAMES), c=never_checked, **engines) as w:
        assert await status(w) == 200
        is_leaking = True
        reloading = asyncio.create_task(w.reload(changed(["a", "c"], change)))
        await asyncio.sleep(20)
        assert await status(w) == 503 and not reloading.done()
        reloading.cancel()


@SAME_ENGINE
async def test_one_pass_does_not_open_the_new_backend_of_an_engine_that_leaked(change):
    async with world(fleet(["a"]), look_up=resolver(NAMES)) as w:
        w.backend("a").record("chat", "leak")
        await w.reload(changed(["a"], change))
        assert await status(w) == 503
        await asyncio.sleep(60)
        assert await status(w) == 200


async def test_short_canaries_do_not_reopen_a_route_that_long_ones_closed():
    longest_salted = 5000
    engine = losing_the_salt(lambda _, request: len(json.dumps(request)) > longest_salted)
    async with world(fleet(["a"], check_every="30s"), a=engine) as w:
        assert await status(w) == 200
        await w.reload(fleet(["a"], canary_kb=16))
        await asyncio.sleep(10)
        await w.reload(fleet(["a"], check_every="30s"))
        await asyncio.sleep(90)
        assert await status(w) == 503
        longest_salted = float("inf")
        await asyncio.sleep(120)
        assert await status(w) == 200


async def test_one_engines_leak_does_not_set_back_anothers_passes():
    async with world(fleet(["a", "b"])) as w:
        for event in ("leak", "pass", "pass"):
            w.backend("a").record("chat", event)
        w.backend("b").record("chat", "leak")
        assert w.backend("a").health["chat"] == "passed_twice"


async def test_a_leak_is_not_lost_when_another_route_closes_during_its_check(monkeypatch):
    async with world(fleet(["a"], check_every="30s")) as w:
        backend, was_found = w.backend("a"), asyncio.Event()

        async def check(_, route, models):
            if route != "completions":
                return Finding.PASSED
            backend.inherit_leak("chat", backend.check_size)
            was_found.set()
            return Finding.LEAKS

        monkeypatch.setattr(Prober, "_check", check)
        await was_found.wait()
        assert backend.health["completions"] == "leaked"


@pytest.mark.parametrize(
    ("url", "is_same"),
    [
        ("http://A:80/v1", True),
        ("http://10.0.0.1", True),
        ("http://a:81", False),
        ("http://a/other", False),
        ("http://10.0.0.2", False),
        ("http://behind-one-proxy", False),
    ],
)
def test_an_engine_is_known_by_its_name_and_by_that_names_addresses(url, is_same):
    addresses = dict.fromkeys(["a", "behind-one-proxy"], frozenset({"10.0.0.1"}))
    one, other = Address.parse("http://a"), Address.parse(url)
    assert (one == other or is_one_engine(one, other, addresses)) == is_same
