"""The fields of Anthropic's Messages API."""

from partywall.wire.fields.common import (
    COMMON,
    ECHOED,
    HINT,
    LABEL,
    NOT_SHOWN,
    PARTITION,
    PLACEMENT,
    SAMPLING,
    SERVER_SIDE,
    SET_BY_THE_GATEWAY,
    STATEFUL,
    STOP_STRINGS,
    TEMPLATE_ARGUMENTS,
    UPLOADED,
    VENDOR_DEFINED,
    each,
)
from partywall.wire.shape import ANY, MEDIA_URL, Json, Kinds, Refused, Using

CACHE_COUNTERS = ("cache_read_input_tokens", "cache_creation_input_tokens")
DELTA_TEXT = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_RUN_BY_THE_SERVER = "web_* *code_execution* tool_search* server_tool_use container* mcp* advisor* wait_*"
_REFUSALS = each(_RUN_BY_THE_SERVER, SERVER_SIDE) | each(
    "bash* text_editor* computer* memory* browser*", VENDOR_DEFINED
)
_TEXT: Json = {"text": str, "citations": HINT, "cache_control": PARTITION, "parsed_output": ECHOED}
_SOURCE: Json = {
    "type": Kinds({"base64": "media", "url": "remote_media", "text": None, "content": None}, {"file": UPLOADED.reason}),
    "media_type": str,
    "data": Using("inline_data", str),
    "url": MEDIA_URL,
    "file_id": UPLOADED,
}
_PICTURE: Json = {"type": Kinds({"text": None, "image": "media"}), **_TEXT, "source": _SOURCE, "transformations": HINT}
_CONTENT_KINDS = {"text": None, "image": "media", "document": None, "search_result": None, "tool_reference": None}
_CONTENT: Json = {
    **_PICTURE,
    "type": Kinds(_CONTENT_KINDS, _REFUSALS),
    "source": (str, _SOURCE | {"content": (str, [_PICTURE])}),
    **each("title context tool_name", str),
    "content": [_PICTURE],
}
_BLOCK: Json = {
    **_CONTENT,
    "type": Kinds(_CONTENT_KINDS | each("tool_use tool_result thinking redacted_thinking", None), _REFUSALS),
    **each("id name tool_use_id thinking signature data", str),
    "input": ANY,
    "is_error": bool,
    "content": (str, [_CONTENT]),
    **each("caller toolset_name status", HINT),
}
_TOOL: Json = {
    "type": Kinds({"custom": None}, _REFUSALS),
    **each("name description", str),
    "input_schema": ANY,
    **each("strict defer_loading", bool),
    "cache_control": PARTITION,
    **each("eager_input_streaming allowed_callers input_examples", HINT),
}
_FORMAT = Using("structured_output", {"type": {"json_schema"}, "schema": ANY})
COUNT_REQUEST: Json = {
    **COMMON,
    "messages": [{"role": {"user", "assistant", "system"}, "content": (str, [_BLOCK])}],
    "system": (str, [{"type": {"text"}, **_TEXT}]),
    "tools": Using("tools", [_TOOL]),
    "tool_choice": {"type": {"auto", "any", "tool", "none"}, "name": str, "disable_parallel_tool_use": bool},
    "thinking": {"type": str, "budget_tokens": int, "display": str},
    "output_config": {"effort": str, "format": _FORMAT, "task_budget": HINT},
    "chat_template_kwargs": TEMPLATE_ARGUMENTS,
    "cache_control": PARTITION,
    **each("speed inference_geo", PLACEMENT),
    **each("user_profile_id workspace_id billing_policy", LABEL),
    **each("betas context_management compaction diagnostics fallbacks fallback_credit_token", HINT),
    "server_timeout_minutes": HINT,
    **each("container resumption thread", STATEFUL),
    "mcp_servers": Refused(SERVER_SIDE, owned=True),
}
REQUEST: Json = {**SAMPLING, **COUNT_REQUEST, "max_tokens": int, "stop_sequences": STOP_STRINGS}

_USAGE: Json = {
    **dict.fromkeys(("input_tokens", "output_tokens", *CACHE_COUNTERS), int),
    **each("cache_creation inference_geo output_tokens_details server_tool_use service_tier speed", NOT_SHOWN),
}
_STOP: Json = {**each("stop_reason stop_sequence", str), **each("stop_details container", NOT_SHOWN)}
REPLY: Json = {
    "content": [_BLOCK],
    **_STOP,
    "usage": _USAGE,
    **each("id type role model", SET_BY_THE_GATEWAY),
    "diagnostics": NOT_SHOWN,
}
EVENT: Json = {
    "type": str,
    "index": int,
    "message": SET_BY_THE_GATEWAY,
    "content_block": _BLOCK,
    "delta": {**dict.fromkeys(("type", "signature", *DELTA_TEXT.values()), str), **_STOP, "citation": NOT_SHOWN},
    "usage": _USAGE,
}
COUNT_REPLY: Json = {"input_tokens": int}
