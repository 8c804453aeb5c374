"""Policies with several backends."""

import asyncio

from partywall.sim.app import SimApp
from tests.support.shares import shares_policy
from tests.support.world import backend, policy

NAMES = ["a", "b", "c"]


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,x"}}]


def fleet(names=NAMES, **options):
    return policy(backends=[backend(name=name, url=f"http://{name}", **options) for name in names])


def mixed(**sections):
    document = shares_policy(**sections)
    document["backends"].append(backend(name="stock", url="http://stock"))
    return document


def two_with_shares(**sections):
    document = shares_policy(**sections)
    document["backends"] += [document["backends"][0] | {"name": "more", "url": "http://more", "control": "more:1"}]
    return document


async def never_checked(exchange):
    await asyncio.sleep(200 * (exchange.method == "POST"))
    return await SimApp()(exchange)


def counts(w):
    return {name: len(w.received(name)) for name in w.engines}


def resolver(names):
    async def look_up(host):
        if not names[host]:
            raise OSError("no such name")
        return frozenset(names[host])

    return look_up
