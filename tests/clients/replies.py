"""One text or one tool call, as vLLM says it in each dialect: a plain reply, and the events of a stream."""

import json
import secrets
import time
from typing import NamedTuple

PROMPT_TOKENS, OUTPUT_TOKENS = 20, 10


class Call(NamedTuple):
    name: str
    arguments: dict


def _id(prefix):
    return prefix + secrets.token_hex(8)


def _pieces(text):
    return [text[i : i + 12] for i in range(0, len(text), 12)]


def chat(request, said):
    if isinstance(said, Call):
        text, reason = json.dumps(said.arguments), "tool_calls"
        call = {"id": _id("chatcmpl-tool-"), "type": "function"}
        message = {"content": None, "tool_calls": [call | {"function": {"name": said.name, "arguments": text}}]}
        parts = [call | {"function": {"name": said.name}}, *({"function": {"arguments": p}} for p in _pieces(text))]
        deltas = [{"tool_calls": [{"index": 0} | part]} for part in parts]
    else:
        message, reason = {"content": said, "tool_calls": []}, "stop"
        deltas = [{"content": piece} for piece in _pieces(said)]
    head = {"id": _id("chatcmpl-"), "created": int(time.time()), "model": request["model"]}
    usage = {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
    }
    choice = {"index": 0, "logprobs": None, "finish_reason": reason}
    chunks = [choice | {"delta": d, "finish_reason": None} for d in [{"role": "assistant", "content": ""}, *deltas]]
    events = [{"choices": [chunk]} for chunk in [*chunks, choice | {"delta": {}}]]
    if (request.get("stream_options") or {}).get("include_usage"):
        events.append({"choices": [], "usage": usage})
    choices = [choice | {"message": {"role": "assistant", "refusal": None} | message}]
    reply = head | {"object": "chat.completion", "choices": choices, "usage": usage}
    return reply, [head | {"object": "chat.completion.chunk"} | event for event in events]


def responses(request, said):
    if isinstance(said, Call):
        text = json.dumps(said.arguments)
        item = {"type": "function_call", "id": _id("fc_"), "call_id": _id("call_"), "name": said.name}
        opening, item = item | {"arguments": ""}, item | {"arguments": text}
        steps = [("function_call_arguments.delta", {"delta": piece}) for piece in _pieces(text)]
        steps.append(("function_call_arguments.done", {"arguments": text, "name": said.name}))
    else:
        part = {"type": "output_text", "text": said, "annotations": [], "logprobs": []}
        opening = {"type": "message", "id": _id("msg_"), "role": "assistant", "content": []}
        item = opening | {"content": [part]}
        steps = [
            ("content_part.added", {"part": part | {"text": ""}}),
            *(("output_text.delta", {"delta": piece, "logprobs": []}) for piece in _pieces(said)),
            ("output_text.done", {"text": said, "logprobs": []}),
            ("content_part.done", {"part": part}),
        ]
        steps = [(kind, fields | {"content_index": 0}) for kind, fields in steps]
    item = item | {"status": "completed"}
    begun = {
        "id": _id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request["model"],
        "status": "in_progress",
        "output": [],
        "incomplete_details": None,
        "parallel_tool_calls": request.get("parallel_tool_calls", True),
        "tool_choice": request.get("tool_choice", "auto"),
        "tools": request.get("tools", []),
        "usage": None,
    }
    usage = {
        "input_tokens": PROMPT_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
        "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    reply = begun | {"status": "completed", "output": [item], "usage": usage}
    steps = [
        ("created", {"response": begun}),
        ("in_progress", {"response": begun}),
        ("output_item.added", {"output_index": 0, "item": opening | {"status": "in_progress"}}),
        *((kind, fields | {"output_index": 0, "item_id": item["id"]}) for kind, fields in steps),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": reply}),
    ]
    return reply, [{"type": f"response.{kind}", "sequence_number": i} | rest for i, (kind, rest) in enumerate(steps)]


def messages(request, said):
    if isinstance(said, Call):
        opening = {"type": "tool_use", "id": _id("toolu_"), "name": said.name, "input": {}}
        block, reason = opening | {"input": said.arguments}, "tool_use"
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in _pieces(json.dumps(said.arguments))]
    else:
        opening, block, reason = {"type": "text", "text": ""}, {"type": "text", "text": said}, "end_turn"
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(said)]
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    stop = {"stop_reason": reason, "stop_sequence": None}
    head = {"id": _id("msg_"), "type": "message", "role": "assistant", "model": request["model"]}
    begun = head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage | {"output_tokens": 0}}
    return head | stop | {"content": [block], "usage": usage}, [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": opening},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


BY_ROUTE = {"chat": chat, "responses": responses, "messages": messages}
