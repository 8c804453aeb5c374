"""CPU time in the scheduler: `python -m tools.vllm_wheels -m tools.benchmarks.schedule_time`."""

import time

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


def passes(shares, requests):
    """Against the time that vLLM's own schedulers take, inside ours, for the same passes."""
    names = [f"tenant-{number}" for number in range(shares - 1)]
    with Engine(configuration(asynchronous=True, sequences=256), blocks=20_000) as engine:
        engine.noise = [1]
        engine.tell(table=table(**dict.fromkeys(names, 1 / shares))._replace(tick=0), since=START)
        for number in range(requests):
            engine.request(str(number), ["", *names][number % shares], TICK, list(range(1000, 1020 + number)), 400)
        engine.step()
        scheduler, calls = engine.scheduler, ("schedule", "get_grammar_bitmask", "update_from_output")
        whole = [timed(scheduler, name) for name in calls]
        stock = [timed(share.stock, name) for share in scheduler._all_shares() for name in calls]
        engine.run()
        count = len({id(shape) for shapes in engine.worker.batches.values() for shape in shapes})
    all_ms, stock_ms = (sum(map(sum, each)) / count for each in (whole, stock))
    return f"{all_ms:.2f} ms for each forward pass, of which {all_ms - stock_ms:.2f} ms are Partywall's"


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
    for shares, requests in ((4, 4), (4, 64), (17, 17), (17, 128)):
        print(f"The pool and {shares - 1} shares, {requests} requests: {passes(shares, requests)}")
    for is_cache_full in (False, True):
        print(f"Ten new shares, {'full' if is_cache_full else 'empty'} cache: {ten_new_shares(is_cache_full)}")
