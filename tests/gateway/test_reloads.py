"""A new policy, while requests are under way."""

import asyncio

import pytest

from partywall.errors import UserError
from partywall.net.clock import now
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import DIALECTS
from tests.support.fleet import Fleet
from tests.support.scripted import Scripted
from tests.support.world import PACED, WINDOWS, backend, chat, policy, tenant, world

ONE_LANE = {"scheduling": {"lanes": 1}}
ROTATED = [tenant("rotated") | {"name": "victim"}, tenant("prober")]


def hanging():
    app = Scripted(lambda exchange, body: asyncio.sleep(10_000), trigger="")
    app.hangs = True
    return app


async def statuses(w, *keys):
    return [(await w.send(key, chat())).status for key in keys]


async def queue_up(w, who="prober"):
    replies = asyncio.gather(*(w.send(who, chat(max_tokens=200)) for _ in range(4)))
    await asyncio.sleep(0.05)
    return replies


async def test_a_key_is_rotated_without_the_engine_and_its_backend_keeps_its_standing():
    async with world(policy()) as w:
        sent, began = len(w.engines["main"].sent), now()
        await w.reload(policy(tenants=ROTATED))
        assert (now(), len(w.engines["main"].sent)) == (began, sent)
        assert await statuses(w, "victim", "rotated", "prober") == [401, 200, 200]


async def test_keys_do_not_wait_for_a_new_backends_check():
    async with world(policy(), slow=hanging()) as w:
        backends = [backend(), backend("slow", models=["other"])]
        reloading = asyncio.create_task(w.reload(policy(tenants=ROTATED, backends=backends)))
        await asyncio.sleep(0.01)
        assert (await statuses(w, "victim", "rotated"), reloading.done()) == ([401, 200], False)
        await reloading
        assert await statuses(w, "rotated") == [200]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (policy(WINDOWS, tenants=[tenant("prober"), tenant("new", sensitive=True)]), "restart"),
        (policy(tenants=[tenant("prober"), tenant("new"), {"name": "b", "keys": [{"env": "UNSET_KEY"}]}]), "UNSET_KEY"),
    ],
)
async def test_a_removed_key_dies_even_if_the_rest_of_the_policy_cannot_take_over(document, cause):
    async with world(policy()) as w:
        with pytest.raises(UserError, match=cause):
            await w.reload(document)
        assert await statuses(w, "victim", "prober", "new") == [401, 200, 503]


async def test_nothing_of_a_former_tenant_reaches_or_stays_on_a_backend_that_became_dedicated():
    engine = SimApp()
    async with world(policy(ONE_LANE), main=engine) as w:
        replies = await queue_up(w)
        await w.reload(policy(ONE_LANE, backends=[backend(tenants=["victim"]), backend("other", tenants=["prober"])]))
        await asyncio.sleep(0.001)
        assert (len(w.received()), engine.engine.active) == (1, set())
        running, *waiting = await replies
        assert running.json["error"]["code"] == "policy_changed" and len(w.received("other")) == len(waiting)
        assert (len(w.received()), await statuses(w, "prober")) == (1, [200])


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (policy(ONE_LANE, tenants=ROTATED), [200] * 4),
        (policy(ONE_LANE, tenants=[tenant("victim"), tenant("new") | {"name": "prober"}]), [200, 503, 503, 503]),
        (policy(ONE_LANE | {"caching": {"kv_cache_scope": "per_user"}}), [200, 503, 503, 503]),
        (policy(PACED), [200, 503, 503, 503]),
        (policy(ONE_LANE, tenants=[tenant("victim"), tenant("third")]), [503] * 4),
    ],
    ids=["another's key", "its key", "its scope", "pacing", "removed"],
)
async def test_queued_requests_go_on_only_if_they_would_be_admitted_alike(document, expected):
    async with world(policy(ONE_LANE)) as w:
        replies = await queue_up(w)
        await w.reload(document)
        assert [reply.status for reply in await replies] == expected
        assert (w.runtime.leases.taken, w.runtime.context.requests) == (0, {})


async def test_a_reload_does_not_forgive_a_leak():
    engine = SimApp(SimSettings(unsalted_routes=tuple(DIALECTS)))
    async with world(policy(), main=engine) as w:
        engine.settings = SimSettings()
        await w.reload(policy(backends=[backend(models=["simulated"])]))
        assert await statuses(w, "victim") == [503]
        await asyncio.sleep(30)
        assert await statuses(w, "victim") == [200]


@pytest.mark.parametrize("change", [{"canary_kb": 2}, {"replicas": 2}, {"name": "renamed"}, {"models": ["simulated"]}])
async def test_an_engine_serves_without_a_break_through_a_change_of_its_settings(change):
    async with world(policy(), main=Fleet(2, "in turn")) as w:
        engine, changed = w.backend(), backend() | change
        await w.reload(policy(backends=[changed]))
        for _ in range(30):
            assert await statuses(w, "victim") == [200]
            await asyncio.sleep(0.1)
        assert w.backend(changed["name"]) is engine


@pytest.mark.parametrize("leaks", [False, True])
async def test_a_dedicated_engine_that_gets_a_second_tenant_is_checked_first(leaks):
    engine = SimApp(SimSettings(unsalted_routes=tuple(DIALECTS) * leaks))
    async with world(policy(tenants=[tenant("victim")]), main=engine) as w:
        assert await statuses(w, "victim") == [200]
        await w.reload(policy())
        assert await statuses(w, "prober") == [503]
        await asyncio.sleep(20)
        assert await statuses(w, "prober") == [503 if leaks else 200]


async def test_a_leak_is_not_lived_down_while_nothing_depends_on_the_partition():
    async with world(policy()) as w:
        w.backend().record("chat", "leak")
        await w.reload(policy(backends=[backend(canary_kb=2)], tenants=[tenant("victim")]))
        await asyncio.sleep(60)
        assert await statuses(w, "victim") == [200]
        await w.reload(policy())
        await w.backend().checked.wait()
        assert w.backend().health["chat"] == "passed_once"
