"""CPU time in `schedule()`: `python -m devtools.vllm_wheels -m benchmarks.schedule_time`."""

import statistics
import time
from itertools import product

from tests.in_vllm.engine import START, TICK, Engine, configuration, prompt, table


def timed(owner, name):
    """Gives a list that gets the milliseconds of each call."""
    method, calls = getattr(owner, name), []

    def call(*arguments):
        start = time.thread_time()
        result = method(*arguments)
        calls.append(1000 * (time.thread_time() - start))
        return result

    setattr(owner, name, call)
    return calls


def steps(shares, requests):
    names = [f"tenant-{number}" for number in range(shares - 1)]
    with Engine(configuration(sequences=256), blocks=20_000) as engine:
        # A long tick, so that every request is in every step.
        engine.tell(table=table(**dict.fromkeys(names, 1 / shares))._replace(tick=10 * TICK), since=START)
        for number in range(requests):
            engine.request(str(number), ["", *names][number % shares], TICK, list(range(1000, 1020 + number)), 400)
        schedule, times = engine.scheduler.schedule, []

        def timed_if_full(*arguments):
            start = time.thread_time()
            step = schedule(*arguments)
            if len(step.num_scheduled_tokens) == requests:
                times.append(1000 * (time.thread_time() - start))
            return step

        engine.scheduler.schedule = timed_if_full
        engine.run()
    return f"median {statistics.median(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.2f} ms"


def ten_new_shares(is_cache_full):
    """They take half of the pool's 28,000 blocks."""
    with Engine(configuration(), blocks=28_000) as engine:
        for number in range(220 * is_cache_full):
            engine.request(str(number), None, 0, prompt(number, 2040), 1)
        engine.run()
        prepared, resized = (timed(engine.scheduler._engine, name) for name in ("prepare", "resize"))
        engine.tell(table=table(**dict.fromkeys("abcdefghij", 0.05)), since=engine.clock.time + TICK)
        engine.request("r", "a", engine.clock.time - START + 2 * TICK, prompt(0, 5), 1)
        engine.run()
    return f"{prepared[0]:.1f} ms on the control thread, {resized[0]:.1f} ms on the engine's"


if __name__ == "__main__":
    for shares, requests in product((1, 32), (32, 128)):
        print(f"{shares} shares, {requests} requests in the step: {steps(shares, requests)}")
    for is_cache_full in (False, True):
        print(f"Ten new shares, {'full' if is_cache_full else 'empty'} cache: {ten_new_shares(is_cache_full)}")
