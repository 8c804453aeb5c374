"""Every route of a real engine through the gateway: `python -m tools.benchmarks.engines [CASE...]`.

With BODIES set to a folder of files named ROUTE.NAME.json, those are sent too.
"""

import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path

from partywall.wire.routes import DIALECTS
from partywall.wire.sse import DONE, EventParser
from tools.benchmarks.harness import COUNTERS, ENGINE_CORE, OTHER_CORE, guarded, key_of, main, sglang, tenant, vllm
from tools.servers import ISOLATING, llama

TENANTS = [tenant(name) for name in "abc"]
PADDED = {"x-partywall-sensitive": "true"}
OTHER_BODIES = {
    "count_tokens": {"messages": [{"role": "user", "content": "hello"}]},
    "tokenize": {"prompt": "hello", "content": "hello"},
    "detokenize": {"tokens": [28120]},
}


def post(server, who, path, body, headers=None):
    headers = {"authorization": f"Bearer {key_of(who)}", **(headers or {})}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def cached_tokens(server, dialect, words):
    """On a first send, the same tenant's repeats, and two other tenants'."""
    replies = [json.loads(post(server, who, dialect.path, dialect.simple_request(words, 4))[1]) for who in "aaabc"]
    return [dialect.usage(reply).cached or 0 for reply in replies]


def streams(server, dialect, headers):
    status, body = post(server, "a", dialect.path, dialect.simple_request("hello", 8) | {"stream": True}, headers)
    events = [json.loads(data) for data in EventParser().feed(body) if data != DONE]
    return status == 200 and bool(events) and not any("error" in event for event in events)


def try_routes(label, engine, kind, tenants=TENANTS):
    started = time.monotonic()
    with guarded(engine, kind, COUNTERS, tenants=tenants) as server:
        print(f"{label}: ready after {time.monotonic() - started:.0f} s", flush=True)
        for name, dialect in DIALECTS.items():
            status, body = post(server, "a", dialect.path, OTHER_BODIES.get(name) or dialect.simple_request("hello", 4))
            result = f"{status} {body[:160].decode() if status != 200 else ''}"
            if status == 200 and dialect.limit_field:
                result += f"streamed {streams(server, dialect, {})}, padded {streams(server, dialect, PADDED)}"
                if len(tenants) > 1:
                    result += f", cached {cached_tokens(server, dialect, f'{name} ' + 'some words ' * 150)}"
            print(f"  {name}: {result}", flush=True)
        status, body = post(
            server, "a", DIALECTS["chat"].path, DIALECTS["chat"].simple_request("word " * 5000, 4) | {"stream": True}
        )
        print(f"  too long: {status} {json.loads(body)['error'].get('reason')}")
        for path in sorted(Path(os.environ["BODIES"]).glob("*.json")) if "BODIES" in os.environ else ():
            dialect, body = DIALECTS[path.name.partition(".")[0]], json.loads(path.read_text())
            limit = {dialect.limit_field: 4} if dialect.limit_field else {}
            status, reply = post(server, "a", dialect.path, body | {"model": None} | limit)
            print(f"  {path.stem}: {status} {reply[:260].decode() if status != 200 else ''}", flush=True)
        print(
            *(line for line in server.output().splitlines() if '"warning"' in line or "route_passed" in line), sep="\n"
        )


def on_llama():
    with llama("-np", 3, *ISOLATING, core=ENGINE_CORE) as engine:
        try_routes("llama.cpp 3L", engine, "llama.cpp")


def on_vllm():
    with vllm(
        "--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--tool-call-parser", "hermes", layers=3
    ) as engine:
        try_routes("vLLM 3L", engine, "vllm")


def on_sglang():
    with sglang("--enable-cache-report", "--dp-size", 2, layers=3, cores=f"{ENGINE_CORE}|{OTHER_CORE}") as engine:
        try_routes("SGLang 3L, two ranks", engine, "sglang")
        try_routes("SGLang 3L, two ranks, dedicated", engine, "sglang", TENANTS[:1])


if __name__ == "__main__":
    main([on_llama, on_vllm, on_sglang])
