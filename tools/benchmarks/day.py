"""Days of trouble on a fleet, with the default budgets, in virtual time: `python -m tools.benchmarks.day [CASE...]`.

The engines and the trouble are simulated. `tests/support/trouble.py` describes both.
"""

import logging
import os
import statistics

from tests.support.shares import SECRET
from tests.support.trouble import fleet, slow_polls, troubled_hours
from tests.support.virtual import run
from tools.benchmarks.harness import main


async def measure(processes, replicas, hours, **metering):
    async with fleet(processes, replicas, **metering) as f:
        quiet = statistics.median([await f.ask(f.gateways[0], text=str(number)) for number in range(9)])
        firsts = sorted([first async for hour in troubled_hours(f, hours) for first in hour if first])
        events, per_source = f.events(), processes * replicas * hours / 24
        cells = [f"{processes} x {replicas}", f"{hours} h", metering.get("stall_allowance_bits", 2000)]
        cells += [f"{1000 * each:.0f} ms" for each in (quiet, statistics.median(firsts), firsts[len(firsts) * 9 // 10])]
        cells += [f"{events[kind] / per_source:.0f}" for kind in ("stall", "pause", "outage", "offset")]
        print("| " + " | ".join(map(str, [*cells, dict(f.outcomes)])) + " |", flush=True)


def allowances():
    for bits in (2000, 4000, 8000, 16_000):
        run(measure(1, 1, 24, stall_allowance_bits=bits))


def a_day():
    run(measure(2, 4, 24))


def a_week():
    run(measure(2, 4, 7 * 24))


def a_large_fleet():
    run(measure(12, 32, int(os.environ.get("HOURS", 24))))


if __name__ == "__main__":
    os.environ["PARTYWALL_SECRET"] = SECRET.decode()
    logging.disable(logging.WARNING)
    print("| Fleet | Time | Allowance | First token: quiet, median, p90 | Stalls, pauses, outages and offsets a day |")
    with slow_polls(60):
        main([allowances, a_day, a_week, a_large_fleet])
