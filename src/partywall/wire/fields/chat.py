"""The fields of chat completions and text completions."""

from partywall.wire.fields.common import (
    DISCLOSURE,
    ECHOED,
    ENGINE_SAMPLING,
    HINT,
    MULTIPLIES,
    NOT_SHOWN,
    NOT_STORED,
    PARTITION,
    SERVER_SIDE,
    SET_BY_THE_GATEWAY,
    STATEFUL,
    TEMPLATE_ARGUMENTS,
    TOKENISING,
    UPLOADED,
    each,
)
from partywall.wire.shape import ANY, MEDIA_DATA, MEDIA_URL, Dropped, Json, Kinds, Refused, Using

TEXT_FIELDS = ("reasoning_content", "reasoning", "content", "refusal")
_LEGACY = Dropped("is the form of tools that came before `tools`, which engines ignore", named=True)
_NO_AUDIO = "asks for speech, which engines do not give on this route"
_FORMATS = {"text": None, "json_object": "structured_output", "json_schema": "structured_output"}
_CHOICES: Json = {
    **ENGINE_SAMPLING,
    **TOKENISING,
    **each("max_tokens n n_predict", int),
    "echo": Using("unbounded", Using("moves_prefix", bool)),
    "best_of": MULTIPLIES,
    "stream_options": {"include_usage": bool, "include_obfuscation": HINT, "continuous_usage_stats": DISCLOSURE},
    "response_format": {
        "type": Kinds(_FORMATS | {"structural_tag": "grammar"}),
        "json_schema": Using("structured_output", {"name": str, "description": str, "schema": ANY, "strict": bool}),
        "schema": Using("structured_output", ANY),
        **each("format structures triggers at_least_one", Using("grammar", ANY)),
    },
}
_CACHE_MARKS: Json = each("cache_control prompt_cache_breakpoint uuid content_hash", PARTITION)
_MEDIA: Json = {"url": MEDIA_URL, "detail": str, **_CACHE_MARKS}
_PART: Json = {
    "type": Kinds(
        dict.fromkeys(("text", "refusal", "thinking", "tool_reference"))
        | dict.fromkeys(("image_url", "input_audio", "audio_url", "video_url", "file"), "media"),
        {"*_embeds": "would replace the prompt that the gateway measured"},
    ),
    **each("text refusal thinking name", str),
    **each("image_url audio_url video_url", (MEDIA_URL, _MEDIA)),
    "input_audio": Using("media", {"data": MEDIA_DATA, "format": str}),
    "file": Using("media", {"file_data": MEDIA_DATA, "filename": str, "file_id": UPLOADED}),
    **_CACHE_MARKS,
}
_TOOL_KINDS = Kinds({"function": None, "custom": None}, {"*": SERVER_SIDE})
_TOOL: Json = {
    "type": _TOOL_KINDS,
    "function": {"name": str, "description": str, "parameters": ANY, "strict": bool, "defer_loading": bool},
    "custom": {
        **each("name description", str),
        "format": {"type": Kinds({"text": None, "grammar": "grammar"}), "grammar": each("definition syntax", str)},
    },
    "defer_loading": bool,
    "cache_control": PARTITION,
}
_NAMED_TOOL: Json = {"type": _TOOL_KINDS, "function": {"name": str}, "custom": {"name": str}}
_CALL: Json = {
    **each("id type", str),
    "index": int,
    "function": {"name": str, "arguments": str, "parsed_arguments": ECHOED},
    "custom": {"name": str, "input": str},
    "provider_specific_fields": ECHOED,
}
_SAID: Json = {"role": str, **dict.fromkeys(TEXT_FIELDS, str), "tool_calls": [_CALL]}
MESSAGE: Json = {
    **_SAID,
    "role": {"system", "developer", "user", "assistant", "tool", "function"},
    "content": (str, [(_PART, str)]),
    **each("name tool_call_id phase", str),
    "prefix": bool,
    "tools": Using("tools", [_TOOL]),
    "function_call": _LEGACY,
    "audio": STATEFUL,
    **each("annotations parsed provider_specific_fields thinking_blocks reasoning_details images", ECHOED),
    "cache_control": PARTITION,
}
CONVERSATION: Json = {
    "messages": [MESSAGE],
    "tools": Using("tools", [_TOOL]),
    "tool_choice": Using(
        "tools",
        (
            {"auto", "none", "required"},
            _NAMED_TOOL
            | {
                "type": Kinds({"function": None, "custom": None, "allowed_tools": None}, {"*": SERVER_SIDE}),
                "allowed_tools": {"mode": str, "tools": [_NAMED_TOOL]},
            },
        ),
        inert=("auto", "none"),
    ),
    "reasoning_effort": str,
    **each("add_generation_prompt continue_final_message", bool),
    "chat_template_kwargs": TEMPLATE_ARGUMENTS,
}
CHAT_REQUEST: Json = {
    **_CHOICES,
    **CONVERSATION,
    "max_completion_tokens": int,
    "parallel_tool_calls": bool,
    "logprobs": Using("logprobs", bool),
    "documents": Using("moves_prefix", ANY),
    "thinking": {"type": str, "budget_tokens": int, "clear_thinking": bool},
    **each("verbosity task", str),
    **each("prediction moderation", HINT),
    **each("functions function_call", _LEGACY),
    "store": NOT_STORED,
    "modalities": Refused(_NO_AUDIO, harmless=([], ["text"])),
    "audio": Refused(_NO_AUDIO),
    "web_search_options": Refused(SERVER_SIDE, owned=True, harmless=()),
}
COMPLETIONS_REQUEST: Json = {
    **_CHOICES,
    "prompt": (str, [(str, int, [int])]),
    "suffix": Using("moves_prefix", str),
    "logprobs": Using("logprobs", int),
}

_CHOICE: Json = {"index": int, "finish_reason": str, "logprobs": ANY}
_HEAD: Json = {
    **each("id object created model", SET_BY_THE_GATEWAY),
    **each("system_fingerprint service_tier metadata moderation obfuscation", NOT_SHOWN),
    **each("timings metrics sglext kv_transfer_params", DISCLOSURE),
    "usage": {
        **each("prompt_tokens completion_tokens total_tokens", int),
        "prompt_tokens_details": {
            "cached_tokens": int,
            **each("cache_write_tokens audio_tokens image_tokens text_tokens", NOT_SHOWN),
        },
        "completion_tokens_details": {
            "reasoning_tokens": int,
            **each("accepted_prediction_tokens rejected_prediction_tokens", DISCLOSURE),
            **each("audio_tokens text_tokens", NOT_SHOWN),
        },
    },
}
_ANSWERED: Json = _SAID | each("annotations audio function_call", NOT_SHOWN)
CHAT_REPLY: Json = {**_HEAD, "choices": [{**_CHOICE, "message": _ANSWERED}]}
CHAT_EVENT: Json = {**_HEAD, "choices": [{**_CHOICE, "delta": _ANSWERED}]}
COMPLETIONS_REPLY: Json = {**_HEAD, "choices": [{**_CHOICE, "text": str}]}
