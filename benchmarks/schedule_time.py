"""CPU time in `schedule()`: `python -m devtools.vllm_wheels -m benchmarks.schedule_time`."""

import statistics
import time

from tests.in_vllm.engine import START, TICK, Engine, configuration, table

REQUESTS = 128


def measure(shares):
    names = [f"tenant-{number}" for number in range(shares - 1)]
    with Engine(configuration(sequences=256), blocks=20_000) as engine:
        # A long tick, so that every request is in every step.
        engine.tell(table=table(**dict.fromkeys(names, 1 / shares))._replace(tick=10 * TICK), since=START)
        for number in range(REQUESTS):
            engine.request(str(number), ["", *names][number % shares], TICK, list(range(1000, 1020 + number)), 400)
        schedule, times = engine.scheduler.schedule, []

        def timed(*arguments):
            start = time.thread_time()
            step = schedule(*arguments)
            if len(step.num_scheduled_tokens) == REQUESTS:
                times.append(1000 * (time.thread_time() - start))
            return step

        engine.scheduler.schedule = timed
        engine.run()
    return f"median {statistics.median(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.2f} ms"


for count in (1, 4, 32):
    print(f"{count} shares, {REQUESTS} requests in the step: {measure(count)}")
