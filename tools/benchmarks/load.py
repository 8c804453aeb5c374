"""Clients that each send one request after another, and take as little CPU as they can."""

import asyncio
import json
import random
import re
import statistics
from typing import NamedTuple

from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import NetworkError
from partywall.wire.words import random_text
from tools.benchmarks.harness import key_of

_TEXT = re.compile(rb'"content": ?"[^"]')
_TEMPLATE_TOKENS = 30


class Timed(NamedTuple):
    tenant: str
    sent: float
    first: float | None
    whole: float
    error: str | None


class Shape(NamedTuple):
    prompt: int = 1000
    reply: int = 128
    streamed: bool = True


async def one(client, tenant, model, shape, rng):
    """Each word of the prompt is about one token."""
    message = {"role": "user", "content": random_text(rng, shape.prompt - _TEMPLATE_TOKENS)}
    body = {"model": model, "messages": [message], "max_tokens": shape.reply, "ignore_eos": True}
    body = json.dumps(body | {"stream": shape.streamed}).encode()
    headers = {"authorization": f"Bearer {key_of(tenant)}", "content-type": "application/json"}
    sent, first, tail = now(), None, b""

    def take(data):
        nonlocal first, tail
        tail = data if data.strip(b":.\n") else tail
        if first is None and _TEXT.search(data):
            first = now() - sent

    try:
        response = await client.request("POST", "/v1/chat/completions", headers, body, silence=600, pool=tenant)
        try:
            await response.deliver(take)
        finally:
            response.close()
    except NetworkError as error:
        return Timed(tenant, sent, first, now() - sent, str(error))
    code = re.search(rb'"error":.*"code": ?"?(\w+)', tail)
    return Timed(
        tenant,
        sent,
        first,
        now() - sent,
        code[1].decode() if code else None if response.status == 200 else str(response.status),
    )


async def keep_busy(url, model, tenants, seconds, shape=Shape(), ramp=2.0):  # noqa: B008
    """One client for each entry of `tenants`. They start evenly over `ramp`, and the last replies are waited for.

    In place of `seconds`, a function can say whether to go on.
    """
    client, rng, replies, began = Client(Address.parse(url)), random.Random(), [], now()
    goes_on = seconds if callable(seconds) else lambda: now() < began + seconds

    async def repeat(number, tenant):
        await asyncio.sleep(ramp * number / len(tenants))
        while goes_on():
            replies.append(await one(client, tenant, model, shape, rng))
            if replies[-1].error:
                await asyncio.sleep(1)

    await asyncio.gather(*(repeat(*each) for each in enumerate(tenants)))
    client.close()
    return replies


def medians(replies, start, end):
    """Of the first token and of the whole, for the replies that ran between those times."""
    kept = [each for each in replies if each.sent >= start and each.sent + each.whole <= end] or replies
    assert not any(each.error for each in kept), {each.error for each in kept}
    return statistics.median(each.first or each.whole for each in kept), statistics.median(each.whole for each in kept)
