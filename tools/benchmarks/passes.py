"""What forward passes of their own cost the shares and the pool: `python -m tools.benchmarks.passes [CASE...]`.

The engine is the whole vLLM over the stand-in device, with what `partywall calibrate --write` gives. Stock vLLM is
measured first, in the same run.
"""

import asyncio
import contextlib
import os
import secrets
import statistics
import subprocess
from functools import cache
from pathlib import Path

import uvloop

from partywall.net.clock import now
from partywall.policy.loading import load_policy
from tools.benchmarks.harness import ENGINE_CORE, OTHER_CORE, main, policy_file, read_metrics, tenant, total
from tools.benchmarks.headline import POOL, QUIET, SENSITIVE, ordinary, row, served, ticks_in
from tools.benchmarks.load import Shape, keep_busy, medians
from tools.servers import PARTYWALL, free_port
from tools.standin.launch import DRAFTS, INVARIANT, MODEL, standin

USUAL, COLD, READING = Shape(), Shape(25_000, 1), Shape(8000, 1)
EARLIER = os.environ.get("CALIBRATED") and Path(os.environ["CALIBRATED"])
STREAMS, SECONDS, RAMP = (1, 16, 64), 12, 2.0


def engine(*flags, **options):
    return standin(QUIET, *flags, core=ENGINE_CORE, engine_core=OTHER_CORE, **options)


def measure(url, tenants, shape=USUAL, beside=(), their_shape=USUAL, seconds=SECONDS):
    """The median first token and whole reply of `tenants`, while those `beside` them are busy too."""

    async def both():
        own = asyncio.create_task(keep_busy(url, MODEL, tenants, seconds + 2 * RAMP, shape))
        others = await keep_busy(url, MODEL, beside, lambda: not own.done(), their_shape)
        assert not any(reply.error for reply in others)
        return await own

    began = now()
    return medians(uvloop.run(both()), began + 2 * RAMP, began + 2 * RAMP + seconds)


@cache
def stock():
    with engine() as server:
        figures = {count: measure(server.url, ordinary(count))[1] for count in STREAMS}
        return figures | {"cold": measure(server.url, ordinary(1), COLD, seconds=6)[0]}


def against(label, what, seconds, theirs):
    row("stand-in device", label, what, f"{theirs:.2f} s", f"{seconds:.2f} s", f"{seconds / theirs:.2f}")


@contextlib.contextmanager
def calibrated(*flags, env=None, speculation="none", seconds=100, earlier=None):
    """Gives a function that starts a gateway in front of that engine."""
    control = f"127.0.0.1:{free_port()}"

    def policy(sensitive=SENSITIVE, pool=POOL, timing=None, **backend):
        rules = {"scheduling": {"sensitive_tenants": "shares", "share": "5%", "ordering_leak_mitigation": "bursts"}}
        tenants = [tenant(name, sensitive=True) for name in sensitive] + [tenant(name) for name in pool]
        # A private replica is timed with the default canaries.
        backend |= {"control": control, "speculation": speculation} | ({"canary_kb": 2} if pool else {})
        return policy_file(server, "vllm", rules | {"metering": {}, "timing": timing or {}}, tenants=tenants, **backend)

    @contextlib.contextmanager
    def serving(*tenants, **options):
        began = now()
        with policy(*tenants, ticks=ticks, **options) as path, served(path) as gateway:
            backend = load_policy(path).backends[0]
            gateway.hold = sum(backend.config.ticks.holds) + backend.table.lead / 1e6
            gateway.is_joined = backend.table.joined
            print(f"Ready after {now() - began:.0f} s, with a hold of {1000 * gateway.hold:.0f} ms.", flush=True)
            yield gateway
            metrics = read_metrics(gateway.admin_port)
            stalls, slips = (total(metrics, f"partywall_{kind}_total") for kind in ("stalls", "slips"))
            print(f"{stalls:.0f} stalls and {slips:.0f} slips.", flush=True)

    with engine(*flags, control=control, env=env) as server:
        with contextlib.nullcontext(earlier) if earlier else policy() as path:
            if not earlier:
                subprocess.run([*PARTYWALL, "calibrate", path, "--write", "--max-seconds", str(seconds)], check=True)
            ticks = ticks_in(path)
        yield serving


def one_engine(label, gateway):
    for count in STREAMS:
        for state, beside in {"idle": (), "reading prompts": SENSITIVE}.items():
            whole = measure(gateway.url, ordinary(count), beside=beside, their_shape=READING)[1]
            against(label, f"an ordinary reply, {count} streams, shares {state}", whole, stock()[count])
    against(label, "a sensitive reply, pool idle", measure(gateway.url, SENSITIVE[:1])[1], stock()[1])
    whole = measure(gateway.url, SENSITIVE[:1], beside=ordinary(16))[1]
    against(label, "a sensitive reply, beside 16 streams", whole, stock()[16])


def apart():
    stock()
    with calibrated(earlier=EARLIER) as serving:
        with serving(pool=()) as gateway:
            against("private replica", "a reply, all three busy", measure(gateway.url, SENSITIVE)[1], stock()[1])
            first = measure(gateway.url, SENSITIVE, COLD)[0]
            against("private replica", "first token of 25,000, all three busy", first, stock()["cold"])
        with serving() as gateway:
            one_engine("apart", gateway)


def together():
    stock()
    with calibrated(*INVARIANT["flags"], env=INVARIANT["env"]) as serving, serving() as gateway:
        assert gateway.is_joined, "the invariant stand-in did not pass the check"
        one_engine("together", gateway)


def sixteen_shares():
    names = [f"sensitive-{number}" for number in range(16)]
    with calibrated(earlier=EARLIER) as serving, serving(names) as gateway:
        replies = uvloop.run(keep_busy(gateway.url, MODEL, [*names, *names, *ordinary(4)], 600))
        assert not any(reply.error for reply in replies)
        whole = statistics.median(reply.whole for reply in replies if reply.tenant in names)
        row("stand-in device", "sixteen shares", f"{len(replies)} replies in ten minutes", f"median {whole:.1f} s")


def drafts():
    """The stand-in accepts each of three drafts with a chance of 60%, and drafts for nothing."""
    with calibrated(*DRAFTS, speculation="private", seconds=30) as serving:
        wholes = []
        for rule in ("off_for_sensitive", "allowed"):
            with serving(pool=(), timing={"speculative_decoding": rule}, canary_kb=2) as gateway:
                wholes.append(measure(gateway.url, SENSITIVE)[1])
        against("private replica", "a reply without drafts, and with", wholes[1], wholes[0])


if __name__ == "__main__":
    os.environ.setdefault("PARTYWALL_SECRET", secrets.token_hex(16))
    os.sched_setaffinity(0, {OTHER_CORE})
    row("Engine", "Layout", "Measure", "Stock", "Shares", "Ratio")
    main([apart, sixteen_shares, together, drafts])
