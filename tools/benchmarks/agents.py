"""An agent's loop through both SDKs, on a private replica over the stand-in: `python -m tools.benchmarks.agents`.

CALIBRATED names a policy whose first backend has the stand-in's `ticks`; without it, the engine is calibrated first.
"""

import os
import random
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import openai

from partywall.wire.words import random_text
from tools.benchmarks.fleet import calibrated, engine
from tools.benchmarks.harness import COUNTERS, key_of, policy_file, tenant
from tools.benchmarks.headline import SENSITIVE, SHARES, served, ticks_in
from tools.servers import free_port
from tools.standin.launch import MODEL

SESSIONS, TURNS, OPENING_WORDS, RESULT_WORDS, REPLY_TOKENS = 3, 10, 25_000, 300, 64


def with_openai(url, turns):
    """Gives the reply's first token in seconds, its text, and the part of the prompt that was cached."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key_of("agent"), max_retries=0) as client:
        began, first, text, options = time.monotonic(), None, "", {"stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(
            model=MODEL, messages=turns, max_tokens=REPLY_TOKENS, stream=True, **options
        ):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                first, text = first or time.monotonic() - began, text + piece
    return first, text, chunk.usage.prompt_tokens_details.cached_tokens / chunk.usage.prompt_tokens


def with_anthropic(url, turns):
    with anthropic.Anthropic(base_url=url, api_key=key_of("agent"), max_retries=0) as client:
        began, first = time.monotonic(), None
        with client.messages.stream(model=MODEL, messages=turns, max_tokens=REPLY_TOKENS) as stream:
            for _ in stream.text_stream:
                first = first or time.monotonic() - began
            reply = stream.get_final_message()
    cached = reply.usage.cache_read_input_tokens or 0
    return (
        first,
        reply.content[0].text,
        cached / (cached + reply.usage.input_tokens + (reply.usage.cache_creation_input_tokens or 0)),
    )


def session(ask, _):
    rng, turns, seen = random.Random(), [], []
    for number in range(TURNS):
        turns.append({"role": "user", "content": random_text(rng, RESULT_WORDS if number else OPENING_WORDS)})
        first, text, cached = ask(turns)
        turns.append({"role": "assistant", "content": text})
        seen.append((first, cached))
    return seen


def main():
    control, tenants = f"127.0.0.1:{free_port()}", [tenant(name, sensitive=True) for name in SENSITIVE]
    with engine(control) as server:
        with calibrated(server, control) as path:
            options = {"control": control, "canary_kb": 2, "ticks": ticks_in(path), "tenants": tenants}
        with (
            policy_file(server, "vllm", SHARES | COUNTERS | {"metering": {}}, **options) as path,
            served(path) as front,
        ):
            print("| SDK | First turn | Follow-ups: median | Slowest | Least cached |")
            for ask in (with_openai, with_anthropic):
                with ThreadPoolExecutor(SESSIONS) as threads:
                    runs = list(threads.map(partial(session, partial(ask, front.url)), range(SESSIONS)))
                firsts, cached = zip(*(turn for run in runs for turn in run[1:]), strict=True)
                times = statistics.median(run[0][0] for run in runs), statistics.median(firsts), max(firsts)
                print(
                    f"| {ask.__name__} | {' | '.join(f'{each:.2f} s' for each in times)} | {min(cached):.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    os.environ["PARTYWALL_SECRET"] = secrets.token_hex(16)
    main()
