"""The simulated engine's replies in each dialect, written as vLLM writes them."""

from dataclasses import dataclass
from typing import Any

from partywall.wire.dialect import dig, objects
from partywall.wire.shape import Json


@dataclass(frozen=True)
class Counts:
    prompt: int
    output: int
    cached: int | None


def _flatten(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_flatten(part) for part in content)
    if isinstance(content, dict):
        return _flatten(content.get("text") or content.get("content") or "")
    return f" {content}" if type(content) is int else str(content or "")


def render(route: str, body: Json) -> str:
    """The prompt as the model sees it. The three conversational routes share one template."""
    if route != "responses" and "messages" not in body:
        return _flatten([body.get(name) for name in ("prompt", "input", "query", "documents")])
    turns = body.get("messages") or body["input"]
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if body.get("continue_final_message"):
        return render(route, {"messages": turns[:-1]}) + _flatten(turns[-1])
    tools = "".join(str(dig(tool, "function", "description") or "") for tool in objects(body.get("tools")))
    return tools + "".join(f"<{turn.get('role')}>\n{_flatten(turn)}\n" for turn in turns) + "<assistant>:"


class Replies:
    """This class writes text completions; the other dialects override what differs."""

    def opening(self, counts: Counts) -> list[Json]:
        return []

    def delta(self, text: str) -> Json:
        return {"choices": [{"index": 0, "text": text, "finish_reason": None}]}

    def closing(self, text: str, counts: Counts) -> list[Json]:
        last = self.delta("")
        last["choices"][0]["finish_reason"] = "length"
        return [last, {"choices": [], "usage": self.usage(counts)}]

    def reply(self, text: str, counts: Counts) -> Json:
        return {
            "choices": [{"index": 0, "text": text, "finish_reason": "length"}],
            "usage": self.usage(counts),
        }

    def usage(self, counts: Counts) -> Json:
        totals = {"prompt_tokens": counts.prompt, "completion_tokens": counts.output}
        details = None if counts.cached is None else {"cached_tokens": counts.cached}
        return totals | {"total_tokens": counts.prompt + counts.output, "prompt_tokens_details": details}


class ChatReplies(Replies):
    def opening(self, counts: Counts) -> list[Json]:
        return [{"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]}]

    def delta(self, text: str) -> Json:
        return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": None}]}

    def reply(self, text: str, counts: Counts) -> Json:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
        return {"choices": [choice], "usage": self.usage(counts)}


class EmbeddingsReplies(Replies):
    def reply(self, text: str, counts: Counts) -> Json:
        item = {"object": "embedding", "index": 0, "embedding": [len(text) / 10, counts.prompt / 1000]}
        return {"data": [item], "usage": self.usage(counts)}


class RerankReplies(Replies):
    def reply(self, text: str, counts: Counts) -> Json:
        return {"results": [{"index": 0, "relevance_score": 1 / counts.prompt}], "usage": self.usage(counts)}


class ResponsesReplies(Replies):
    def opening(self, counts: Counts) -> list[Json]:
        item = {"type": "message", "id": "msg_0", "role": "assistant", "status": "in_progress", "content": []}
        return [
            {"type": "response.created", "response": {"status": "in_progress", "output": []}},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            self._about_text("response.content_part.added", part=self._part("")),
        ]

    def delta(self, text: str) -> Json:
        return self._about_text("response.output_text.delta", delta=text)

    def closing(self, text: str, counts: Counts) -> list[Json]:
        reply = self.reply(text, counts)
        return [
            self._about_text("response.output_text.done", text=text),
            {"type": "response.output_item.done", "output_index": 0, "item": reply["output"][0]},
            {"type": "response.completed", "response": reply},
        ]

    def reply(self, text: str, counts: Counts) -> Json:
        item = {"type": "message", "id": "msg_0", "role": "assistant", "content": [self._part(text)]}
        usage: Json = {"input_tokens": counts.prompt, "output_tokens": counts.output}
        if counts.cached is not None:
            usage["input_tokens_details"] = {"cached_tokens": counts.cached}
        return {"status": "completed", "output": [item], "usage": usage}

    def _about_text(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "item_id": "msg_0", "output_index": 0, "content_index": 0, **fields}

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": []}


class MessagesReplies(Replies):
    def opening(self, counts: Counts) -> list[Json]:
        return [
            {"type": "message_start", "message": {"content": [], "usage": self.usage(counts)}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ]

    def delta(self, text: str) -> Json:
        return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}

    def closing(self, text: str, counts: Counts) -> list[Json]:
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": self.usage(counts)},
            {"type": "message_stop"},
        ]

    def reply(self, text: str, counts: Counts) -> Json:
        return {
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens",
            "usage": self.usage(counts),
        }

    def usage(self, counts: Counts) -> Json:
        usage = {"input_tokens": counts.prompt - (counts.cached or 0), "output_tokens": counts.output}
        return usage if counts.cached is None else usage | {"cache_read_input_tokens": counts.cached}


REPLIES = {
    "completions": Replies(),
    "chat": ChatReplies(),
    "embeddings": EmbeddingsReplies(),
    "rerank": RerankReplies(),
    "responses": ResponsesReplies(),
    "messages": MessagesReplies(),
}
