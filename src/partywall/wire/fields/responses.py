"""The fields of OpenAI's Responses API."""

from partywall.wire.fields.common import (
    DISCLOSURE,
    ECHOED,
    ENGINE_SAMPLING,
    HINT,
    LABEL,
    NOT_SHOWN,
    NOT_STORED,
    PARTITION,
    SERVER_SIDE,
    SET_BY_THE_GATEWAY,
    STATEFUL,
    STORED_STATE,
    TEMPLATE_ARGUMENTS,
    UPLOADED,
    VENDOR_DEFINED,
    each,
)
from partywall.wire.shape import ANY, EMPTY_LIST, MEDIA_DATA, MEDIA_URL, NUMBER, Dropped, Json, Kinds, Refused, Using

_RUN_BY_THE_SERVER = "web_search* file_search* code_interpreter* image_generation* mcp* program* container* auto"
_OF_THE_VENDOR = """computer* local_shell* shell* apply_patch* tool_search* clock* video_* configuration_update
    reasoning_deadline current_time_reminder"""
_TOOL_REFUSALS = each(_RUN_BY_THE_SERVER, SERVER_SIDE) | each(_OF_THE_VENDOR, VENDOR_DEFINED)
_PART: Json = {
    "type": Kinds(
        dict.fromkeys(("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"))
        | dict.fromkeys(("input_image", "input_file", "input_audio"), "media"),
        {"input_video_reference": STORED_STATE},
    ),
    **each("text refusal detail filename format", str),
    **each("image_url file_url audio_url", MEDIA_URL),
    "file_data": Using("media", MEDIA_DATA),
    "input_audio": Using("media", {"data": MEDIA_DATA, "format": str}),
    "file_id": UPLOADED,
    **each("uuid prompt_cache_breakpoint", PARTITION),
    "parsed": ECHOED,
    "logprobs": DISCLOSURE,
    "annotations": EMPTY_LIST,
}
_CALLABLE: Json = {
    "type": Kinds({"function": None, "custom": None}, _TOOL_REFUSALS),
    **each("name description", str),
    "parameters": ANY,
    **each("strict defer_loading", bool),
    "format": {"type": Kinds({"text": None, "grammar": "grammar"}), **each("definition syntax", str)},
    **each("allowed_callers async output_schema", HINT),
}
_TOOL: Json = _CALLABLE | {
    "type": Kinds({"function": None, "custom": None, "namespace": None}, _TOOL_REFUSALS),
    "tools": [_CALLABLE],
}
_ITEM_KINDS = "message reasoning function_call function_call_output custom_tool_call custom_tool_call_output"
_ITEM: Json = {
    "type": Kinds(
        each(_ITEM_KINDS, None) | {"additional_tools": "tools"},
        each("item_reference compaction*", STORED_STATE) | _TOOL_REFUSALS,
    ),
    **each("id status role phase call_id name namespace arguments input", str),
    **each("content output", (str, [_PART])),
    "summary": [_PART],
    "tools": Using("tools", [_TOOL]),
    "encrypted_content": Dropped("can be read only by the vendor that wrote it"),
    **each("async caller created_by", HINT),
    **each("parsed_arguments provider_data", ECHOED),
}
_NAMED_TOOL: Json = {"type": _TOOL["type"], **each("name namespace", str)}
_TOOL_CHOICE = (
    {"auto", "none", "required"},
    {
        **_NAMED_TOOL,
        "type": Kinds({"function": None, "custom": None, "allowed_tools": None}, _TOOL_REFUSALS),
        "mode": str,
        "tools": [_NAMED_TOOL],
    },
)
_FORMAT: Json = {
    "type": Kinds({"text": None, "json_object": "structured_output", "json_schema": "structured_output"}),
    **each("name description", str),
    "schema": Using("structured_output", ANY),
    "strict": bool,
}
_SETTINGS: Json = {
    "tools": Using("tools", [_TOOL]),
    "tool_choice": Using("tools", _TOOL_CHOICE, inert=("auto", "none")),
    "parallel_tool_calls": bool,
    "text": {"format": _FORMAT, "verbosity": str},
    "reasoning": {**each("effort summary", str), **each("generate_summary context mode experimental", HINT)},
    "truncation": {"disabled", "auto"},
}
REQUEST: Json = {
    **ENGINE_SAMPLING,
    **_SETTINGS,
    "input": (str, [_ITEM]),
    "instructions": str,
    **each("max_output_tokens max_tool_calls", int),
    "chat_template_kwargs": TEMPLATE_ARGUMENTS,
    "include": Dropped("asks for a part of the reply that the gateway does not return"),
    **each("stream_options moderation image context_management", HINT),
    "access_programs": LABEL,
    "store": NOT_STORED,
    "previous_response_id": Refused(STORED_STATE, owned=True, code="previous_response_not_found"),
    **each("conversation prompt background background_options", STATEFUL),
}

_NOT_REPEATED = """instructions max_output_tokens max_tool_calls top_logprobs metadata user safety_identifier background
    conversation previous_response_id prompt prompt_cache_key prompt_cache_options prompt_cache_retention"""
REPLY: Json = {
    **_SETTINGS,
    "status": str,
    "output": [_ITEM],
    "incomplete_details": {"reason": str},
    **each("temperature top_p", NUMBER),
    "usage": {
        **each("input_tokens output_tokens total_tokens", int),
        "input_tokens_details": {
            **each("cached_tokens cache_write_tokens", int),
            "cache_write_tokens_details": NOT_SHOWN,
        },
        "output_tokens_details": {"reasoning_tokens": int},
    },
    **each("id object created_at model error", SET_BY_THE_GATEWAY),
    **each("completed_at prompt_cache_diagnostics", DISCLOSURE),
    **each("service_tier moderation access_programs image input_transformations tool_usage", NOT_SHOWN),
    **each(_NOT_REPEATED, Dropped("repeats the request, which the gateway may have changed")),
}
EVENT: Json = {
    **each("type item_id delta text refusal arguments input name", str),
    **each("output_index content_index summary_index", int),
    "item": _ITEM,
    "part": _PART,
    **each("response sequence_number", SET_BY_THE_GATEWAY),
    "logprobs": DISCLOSURE,
    **each("obfuscation annotation annotation_index status", NOT_SHOWN),
}
