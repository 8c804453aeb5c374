"""Send a trace through a throw-away gateway to the real engine, with prompts of random words."""

import asyncio
import contextlib
import math
import random
import re
import secrets
import time
from collections.abc import Iterable

from partywall import throwaway
from partywall.audit.settings import Identity
from partywall.audit.target.caller import Caller, TimedCall, Transcript, connect
from partywall.calibrate.driver import to_the_cap
from partywall.controls.shares.connection import ControlConnection, ControlError, share_seal
from partywall.controls.shares.core.messages import Order, Proposal, microseconds
from partywall.cost.engine_model import PATIENCE_SECONDS
from partywall.cost.timeliness import REFUSED, Replay, Served
from partywall.cost.traces import PREFIX_TOKENS, Request
from partywall.cost.variants import Variants
from partywall.errors import UserError
from partywall.gateway.engine.engine import network
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now, sleep_until
from partywall.policy.plan import BackendPlan
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json
from partywall.wire.words import random_text

TEMPLATE_TOKENS = 30
Lane = Iterable[Request]
"""A lane's requests are sent one after another, each no earlier than its time."""
_PAUSE_AFTER_REFUSAL = 0.5
_SAMPLE = re.compile(
    r'^partywall_(slips_total|budget_remaining_bits|budget_bits|overruns_total){.*"([^"]*)"} (\S+)$', re.MULTILINE
)


async def play(
    tenants: dict[str, Identity], lanes: list[Lane], fields: Json, seconds: float = math.inf
) -> list[list[Transcript]]:
    """Returns each lane's transcripts. A lane starts no further request after `seconds`."""
    callers = {name: Caller(who, connect(who), PATIENCE_SECONDS) for name, who in tenants.items()}
    # Each run has new text, so that it finds no earlier run's prompts in the cache.
    seed, start = secrets.token_hex(8), now()

    async def send(lane: Lane) -> list[Transcript]:
        seen = []
        for request in lane:
            await sleep_until(start + request.time)
            seen.append(await callers[request.tenant].call(TimedCall("chat", _body(request, seed) | fields)))
            if not seen[-1].served:
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
            if now() >= start + seconds:
                break
        return seen

    return await asyncio.gather(*map(send, lanes))


def fields_for(backend: BackendPlan) -> Json:
    """Returns the fields that name a request's model, and make its reply run to the cap on tokens."""
    return {"model": next(iter(backend.config.models or ()), None), **to_the_cap(backend)}


async def replay_for_real(variants: Variants, backend: BackendPlan, control: str, requests: list[Request]) -> Replay:
    if backend.has_shares and control != "shares":
        await run_freely(backend)
    async with throwaway.gateway(variants.document(control)) as (url, admin_url):
        senders = throwaway.identities(url, variants.tenants)
        seen = await play(senders, [[request] for request in requests], fields_for(backend))
        served = [_served(transcript) for (transcript,) in seen]
        page = await (await Client(Address.parse(admin_url)).request("GET", "/metrics", {}, silence=30)).body()
    return _with_charges(served, requests, page.decode(), charges_slips=control in ("shares", "pacing"))


async def run_freely(backend: BackendPlan) -> None:
    """Take away the engine's table of shares, so that it schedules as stock vLLM does."""
    epoch = time.time() - now()
    for rank in range(backend.config.ranks or 1):
        transport = network(backend, backend.control_address(rank))
        with contextlib.closing(ControlConnection(transport, share_seal(), epoch)) as control:
            try:
                await control.ask(Order(proposal=Proposal(None, microseconds(epoch + now()))))
            except ControlError as error:
                raise UserError(f"the backend {backend.name}: {error}") from None


def _body(request: Request, seed: str) -> Json:
    words = max(1, request.prompt - TEMPLATE_TOKENS)
    shared = request.prefix[: words // PREFIX_TOKENS]
    parts = [random_text(random.Random(f"{seed}/{block}"), PREFIX_TOKENS) for block in shared]
    parts.append(random_text(random.Random(), words - PREFIX_TOKENS * len(shared)))
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return CHAT.simple_request(" ".join(parts), request.output) | streamed


def _served(outcome: Transcript) -> Served:
    return Served(outcome.first_token_seconds, outcome.seconds) if outcome.served else REFUSED


def _with_charges(served: list[Served], requests: list[Request], metrics: str, charges_slips: bool) -> Replay:
    """The gateway counts by tenant, so each tenant's slips and bits are put on its first requests."""
    figures = {(name, holder): float(value) for name, holder, value in _SAMPLE.findall(metrics)}
    for number, request in enumerate(requests if charges_slips else ()):
        slips = figures["slips_total", request.tenant] = figures.get(("slips_total", request.tenant), 0) - 1
        bits = figures.pop(("budget_bits", request.tenant), 0) - figures.pop(
            ("budget_remaining_bits", request.tenant), 0
        )
        served[number] = served[number]._replace(slipped=slips >= 0, bits=bits)
    return Replay(served, int(sum(value for (name, _), value in figures.items() if name == "overruns_total")))
