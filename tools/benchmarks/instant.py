"""An engine that answers at once, so that only what stands in front of it is measured.

It counts cache hits by salt, which is what lets a gateway's canaries pass. A request's `temperature` is
the pause between its streamed events, in seconds. A request of over 10 MB gets a reply of 40 MB.
"""

import asyncio
import functools
import math
import sys

import uvloop

from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.net.server import Server
from partywall.wire.shape import decode_object, encode

HEAD = {"id": "chatcmpl-0", "created": 0, "model": "instant"}
MODELS = encode({"object": "list", "data": [{"id": "instant", "object": "model", "owned_by": "vllm"}]})
canaries = set()


def reply(cached, text="ok"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 900, "completion_tokens": 1, "total_tokens": 901}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return encode({**HEAD, "object": "chat.completion", "choices": [choice], "usage": usage})


@functools.cache
def embeddings(count):
    vector = [round(math.sin(i) / 10, 10) for i in range(1536)]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)]
    return encode({"data": data, "usage": {"prompt_tokens": count, "total_tokens": count}})


def event(delta, reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": reason}
    return b"data: %b\n\n" % encode({**HEAD, "object": "chat.completion.chunk", "choices": [choice]})


MISS, HIT, TOKEN, END = reply(0), reply(900), event({"content": " word"}), event({}, "length") + b"data: [DONE]\n\n"
LONG = reply(0, "word " * (8 << 20))


async def app(exchange):
    outlet, body = exchange.outlet, await exchange.body()
    if exchange.path == "/v1/embeddings" and b"Canary: " not in body[:200]:
        outlet.respond(200, JSON, embeddings(len(decode_object(body)["input"])))
    elif exchange.path != "/v1/chat/completions":
        outlet.respond(200 if exchange.path in ("/v1/models", "/health") else 404, JSON, MODELS)
    elif b"Canary: " in body[:200]:
        outlet.respond(200, JSON, HIT if body in canaries else MISS)
        canaries.add(body)
    elif len(body) < 2000 and (request := decode_object(body)).get("stream"):
        outlet.start(EVENT_STREAM, event({"role": "assistant"}))
        for _ in range(request["max_tokens"]):
            await asyncio.sleep(request["temperature"])
            if exchange.hung_up:
                return
            outlet.write(TOKEN)
        outlet.end(END)
    else:
        outlet.respond(200, JSON, LONG if len(body) > 10 << 20 else MISS)


async def serve(port):
    await Server(app).listen("127.0.0.1", port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
