"""Keep every lane busy for a while, and measure what the tenants get."""

import asyncio
import math
import random
from dataclasses import dataclass
from statistics import median

from partywall.audit.settings import Identity
from partywall.audit.target.caller import Caller, TimedCall, Transcript, connect
from partywall.errors import UserError
from partywall.gateway.engine.adapters import ADAPTERS
from partywall.net.clock import now
from partywall.policy.schema import Backend
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json
from partywall.wire.words import random_text

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Throughput:
    replies: int
    failed: int
    tokens_per_second: float
    first_token: float
    end: float
    first_token_p99: float
    end_p99: float


async def run_workload(
    tenants: list[Identity], lanes: int, seconds: float, prompt_tokens: int, output_tokens: int, fields: Json
) -> Throughput:
    rng, start = random.Random(), now()

    async def lane(caller: Caller) -> tuple[list[Transcript], float]:
        outcomes: list[Transcript] = []
        while now() < start + seconds:
            body = CHAT.simple_request(random_text(rng, prompt_tokens), output_tokens)
            body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
            outcomes.append(await caller.call(TimedCall("chat", body)))
            if not outcomes[-1].served:
                await asyncio.sleep(0.5)
        return outcomes, now() - start

    callers = [Caller(identity, connect(identity), _TIMEOUT_SECONDS) for identity in tenants]
    results = await asyncio.gather(*(lane(caller) for caller in callers for _ in range(lanes)))
    everything = [outcome for outcomes, _ in results for outcome in outcomes]
    if not (served := [outcome for outcome in everything if outcome.served]):
        raise UserError(f"the workload was not served: {everything[0].problem}")
    rate = sum(sum(o.figures.get("output_tokens", 0) for o in outcomes) / elapsed for outcomes, elapsed in results)
    first_token, end = median(o.first_token_seconds for o in served), median(o.seconds for o in served)
    tails = (_p99([o.first_token_seconds for o in served]), _p99([o.seconds for o in served]))
    return Throughput(len(served), len(everything) - len(served), rate, first_token, end, *tails)


def _p99(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def fields_for(config: Backend) -> Json:
    """What a request needs to name its model, and to run to its cap."""
    takes_ignore_eos = config.engine != "openai" and "ignore_eos" not in ADAPTERS[config.engine].unsupported
    return {"model": next(iter(config.models)) if config.models else None, "ignore_eos": takes_ignore_eos or None}
