"""CPU time in `schedule()`: `python -m devtools.vllm_wheels -m benchmarks.schedule_time`."""

import statistics
import time
from itertools import product

from tests.in_vllm.engine import START, TICK, Engine, configuration, table


def measure(shares, requests):
    names = [f"tenant-{number}" for number in range(shares - 1)]
    with Engine(configuration(sequences=256), blocks=20_000) as engine:
        # A long tick, so that every request is in every step.
        engine.tell(table=table(**dict.fromkeys(names, 1 / shares))._replace(tick=10 * TICK), since=START)
        for number in range(requests):
            engine.request(str(number), ["", *names][number % shares], TICK, list(range(1000, 1020 + number)), 400)
        schedule, times = engine.scheduler.schedule, []

        def timed(*arguments):
            start = time.thread_time()
            step = schedule(*arguments)
            if len(step.num_scheduled_tokens) == requests:
                times.append(1000 * (time.thread_time() - start))
            return step

        engine.scheduler.schedule = timed
        engine.run()
    return f"median {statistics.median(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.2f} ms"


for shares, requests in product((1, 32), (32, 128)):
    print(f"{shares} shares, {requests} requests in the step: {measure(shares, requests)}")
