"""Engines that say exactly what a test needs."""

import asyncio
import json

from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.sim.app import SimApp

CALLS = [("call_a", "weather", '{"city": "Zürich"}'), ("call_b", "clock", '{"zone": "東京"}')]
THOUGHT, SAID = "Two tools are needed.", "Let me look — one moment."
USAGE = {"prompt_tokens": 9, "completion_tokens": 20, "total_tokens": 29, "prompt_tokens_details": {"cached_tokens": 7}}


def pieces(text, size):
    return [text[i : i + size] for i in range(0, len(text), size)]


def chat_events(size=4):
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": piece} for piece in pieces(THOUGHT, size)]
    deltas += [{"content": piece} for piece in pieces(SAID, size)]
    for index, (call_id, name, arguments) in enumerate(CALLS):
        deltas.append({"tool_calls": [{"index": index, "id": call_id, "type": "function", "function": {"name": name}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces(arguments, size)
        ]
    events = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], "timings": {"cache_n": 7}}
    return [*events, last, {"choices": [], "usage": USAGE}]


def chat_reply():
    calls = [{"id": i, "type": "function", "function": {"name": name, "arguments": text}} for i, name, text in CALLS]
    message = {"role": "assistant", "content": SAID, "reasoning_content": THOUGHT, "tool_calls": calls}
    return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}], "usage": USAGE}


def message_reply():
    blocks = [{"type": "thinking", "thinking": THOUGHT, "signature": ""}, {"type": "text", "text": SAID}]
    blocks += [{"type": "tool_use", "id": i, "name": name, "input": json.loads(text)} for i, name, text in CALLS]
    usage = {"input_tokens": 2, "cache_read_input_tokens": 7, "output_tokens": 20}
    return {"content": blocks, "stop_reason": "tool_use", "usage": usage}


def message_events(size=4):
    reply = message_reply()
    events = [{"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}]
    streams = [("thinking", "thinking_delta", "thinking", THOUGHT), ("text", "text_delta", "text", SAID)]
    streams += [("input", "input_json_delta", "partial_json", text) for _, _, text in CALLS]
    for index, (block, (held, kind, field, text)) in enumerate(zip(reply["content"], streams, strict=True)):
        opening = block | {held: {} if held == "input" else ""}
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        for piece in pieces(text, size):
            events.append({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}})
        events += [{"type": "ping"}, {"type": "content_block_stop", "index": index}]
    stop = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": reply["usage"]}
    return [*events, stop, {"type": "message_stop"}]


def frame(event):
    return b"data: %b\r\n\r\n" % json.dumps(event, ensure_ascii=False).encode()


class Scripted(SimApp):
    """Simulated, so it passes the canaries, except that `script` answers requests that hold `trigger`."""

    def __init__(self, script, trigger="scripted", settings=None):
        super().__init__(settings)
        self._script, self._trigger = script, trigger

    async def _complete(self, exchange, dialect, body):
        if self._trigger in json.dumps(body):
            await self._script(exchange, body)
        else:
            await super()._complete(exchange, dialect, body)


async def use_tools(exchange, body):
    anthropic = exchange.path.endswith("messages")
    if not body.get("stream"):
        exchange.outlet.respond(200, JSON, json.dumps(message_reply() if anthropic else chat_reply()).encode())
        return
    exchange.outlet.start(EVENT_STREAM, b": keep-alive\n\n")
    data = b"".join(map(frame, message_events() if anthropic else chat_events()))
    for piece in pieces(data, 37):
        exchange.outlet.write(piece)
    exchange.outlet.end(b"" if anthropic else b"data: [DONE]\n\n")


class Slots:
    """llama.cpp's slots, as far as reuse goes. `reuses` records (who found tokens, who had left them)."""

    def __init__(self, count, honours_pins=True, host_cache=False, speculation=None):
        self._held = [("", "")] * count
        self._locks = [asyncio.Lock() for _ in range(count)]
        self._honours_pins, self._speculation = honours_pins, speculation
        self._host = [] if host_cache else None
        self.reuses = []

    async def __call__(self, exchange):
        slot = {"speculative": bool(self._speculation), "params": {"speculative.types": f"none,{self._speculation}"}}
        pages = {
            "/v1/models": {"data": [{"id": "simulated"}]},
            "/props": {"total_slots": len(self._held)},
            "/slots": [slot],
        }
        if exchange.path == "/v1/completions":
            await self._complete(exchange, json.loads(await exchange.body()))
        else:
            exchange.outlet.respond(
                200 if exchange.path in pages else 404, JSON, json.dumps(pages.get(exchange.path)).encode()
            )

    async def _complete(self, exchange, body):
        prompt, who = body["prompt"], body.get("seed", "canary")
        index = body["id_slot"] if self._honours_pins else 0
        assert type(index) is int
        assert 0 <= index < len(self._held)
        # As in the real engine, a request can dawdle on its way in, and is not cancelled there.
        await asyncio.sleep(body.get("temperature", 0))
        if body.get("top_k") == 400:
            exchange.outlet.respond(400, JSON, b'{"error": {"message": "too long"}}')
            return
        async with self._locks[index]:
            earlier = self._held[index]
            found = [held for held in [earlier, *(self._host or ())] if held[0] == prompt and body["cache_prompt"]]
            self.reuses += [(who, owner) for _, owner in found]
            if self._host is not None and earlier[0] != prompt:
                self._host.append(earlier)
            self._held[index] = prompt, who
            await asyncio.sleep(0.001 if found else 0.02)
            exchange.outlet.start(EVENT_STREAM)
            for _ in range(body["max_tokens"]):
                exchange.outlet.write(frame({"choices": [{"index": 0, "text": " word", "finish_reason": None}]}))
                await asyncio.sleep(0.002)
            usage = {
                "completion_tokens": body["max_tokens"],
                "prompt_tokens_details": {"cached_tokens": 300 * bool(found)},
            }
            last = {"choices": [{"index": 0, "text": "", "finish_reason": "length"}], "usage": usage}
            exchange.outlet.end(frame(last) + b"data: [DONE]\n\n")
