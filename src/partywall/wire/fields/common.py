"""The reasons to drop or refuse a field, and the fields that several routes have."""

from partywall.wire.shape import ANY, NUMBER, Dropped, Json, Refused, Shape, Using


def each(names: str, decision: Shape) -> Json:
    return dict.fromkeys(names.split(), decision)


PARTITION = Dropped("chooses a cache partition, a slot or a cache entry", owned=True)
PLACEMENT = Dropped("chooses a place in the queue, a rank or a peer", owned=True)
ENGINE_ID = Dropped("names a request or a session in the engine", owned=True)
DISCLOSURE = Dropped("would show the engine's cache, chunks or timings", owned=True)
LABEL = Dropped("only labels the request")
HINT = Dropped("is a hint to a vendor's service, which engines ignore")
ECHOED = Dropped("is a client library's own addition to an earlier reply")
INTERNAL = Dropped("is set by the engine for itself", owned=True)
NOT_STORED = Dropped("asks for something to be stored, and nothing is", owned=True)
SET_BY_THE_GATEWAY = Dropped("is set by the gateway")
NOT_SHOWN = Dropped("describes the vendor's service or the engine, not the reply")

STORED_STATE = (
    "needs stored state, which has no owner in the engine; send the whole conversation "
    "(in the Vercel AI SDK, set the provider option `store: false`)"
)
SERVER_SIDE = (
    "is a tool that the server runs, which would leave the cache partition; declare a function tool "
    '(in Codex, set `web_search = "disabled"`)'
)
VENDOR_DEFINED = "is defined by a vendor's service, and no engine has it; declare a function tool or send text"
STATEFUL = Refused(STORED_STATE, owned=True)
UPLOADED = Refused("names an uploaded file, which has no owner in the engine; send the data inline", owned=True)
REPLACES_PROMPT = Refused("would replace the prompt that the gateway measured", owned=True)
RUNS_CODE = Refused("would run the client's own code in the engine", owned=True)
MULTIPLIES = Refused("multiplies the work beyond what the caps count", owned=True, harmless=(False, 1))
ALTERS_MEDIA = Refused("alters entries of a media cache that all tenants share", if_shared=True)

OWNED: Json = {
    **each("cache_salt extra_key id_slot cache_prompt n_cache_reuse n_keep n_discard", PARTITION),
    **each("prompt_cache_key prompt_cache_retention prompt_cache_options", PARTITION),
    **each("priority service_tier routed_dp_rank data_parallel_rank disagg_prefill_dp_rank routing_key", PLACEMENT),
    **each("bootstrap_host bootstrap_port bootstrap_room kv_transfer_params ec_transfer_params", PLACEMENT),
    **each("disaggregated_params storage_routing", PLACEMENT),
    **each("request_id rid session_id session_params conversation_params", ENGINE_ID),
    **each("vllm_xargs extra_body custom_params options", Dropped("can hold any other field", owned=True)),
    **each("verbose timings_per_token return_progress return_tokens response_fields stream_interval", DISCLOSURE),
    **each("sse_ping_interval return_meta_info return_cached_tokens_details return_spec_tokens_details", DISCLOSURE),
    **each("n_cmpl n_predict max_new_tokens", Refused("would override the caps; send `n` or `max_tokens`", owned=True)),
    **each("input_ids prompt_token_ids prompt_embeds mm_payload previous_input_messages", REPLACES_PROMPT),
    **each("embed_overrides embed_override_token_id", REPLACES_PROMPT),
    **each("chat_template custom_logit_processor logits_processors", RUNS_CODE),
    **each("lora lora_path lora_request", Refused("chooses an adapter outside `model`", owned=True)),
    "keep_alive": Dropped("loads or unloads the model for everyone", owned=True),
}
COMMON: Json = {
    "model": str,
    **OWNED,
    **each("user safety_identifier metadata client_metadata custom_labels", LABEL),
    **each("mm_processor_kwargs media_io_kwargs images_config video_config", ALTERS_MEDIA),
    **each("max_dynamic_patch min_dynamic_patch use_audio_in_video", ALTERS_MEDIA),
}
_UNRETURNED = """return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text return_mm_kwargs
    return_hidden_states return_routed_experts routed_experts_start_len routed_experts_prompt_start
    return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext return_sampling_mask
    sampling_logprobs_mode return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64
    enable_response_messages"""
SAMPLING: Json = {
    **COMMON,
    "stream": bool,
    **each("temperature top_p", NUMBER),
    "top_k": int,
    **each(_UNRETURNED, Dropped("asks for a part of the reply that the gateway does not return")),
    **each("watermark watermarking", Dropped("is the operator's setting", owned=True)),
}
_LLAMA_SAMPLERS = """repeat_penalty typical_p top_n_sigma xtc_probability xtc_threshold dynatemp_range dynatemp_exponent
    mirostat_tau mirostat_eta adaptive_target adaptive_decay dry_multiplier dry_base"""
COMPILED = ("structured_output", "grammar", "tools")
"""An engine may compile a grammar for these features."""
_STRUCTURED_OUTPUTS: Json = {
    "json": Using("structured_output", ANY),
    "choice": Using("structured_output", [str]),
    "json_object": Using("structured_output", bool),
    **each("regex grammar structural_tag whitespace_pattern", Using("grammar", str)),
    **each("disable_any_whitespace disable_additional_properties", bool),
}
_LONGEST_STOP = 1024
STOP_STRINGS = [Using("unbounded", str, beyond=_LONGEST_STOP)]
ENGINE_SAMPLING: Json = {
    **SAMPLING,
    **each("seed min_tokens mirostat min_keep n_indent dry_allowed_length", int),
    **each("presence_penalty frequency_penalty repetition_penalty min_p length_penalty", NUMBER),
    **each(_LLAMA_SAMPLERS, NUMBER),
    **each(
        "ignore_eos include_stop_str_in_output no_stop_trim skip_special_tokens spaces_between_special_tokens", bool
    ),
    "stop": Using("unbounded", (STOP_STRINGS, str), beyond=_LONGEST_STOP),
    "samplers": Using("unbounded", (str, [str])),
    **each("repeat_last_n dry_penalty_last_n", Using("unbounded", int, inert=(0,))),
    # Beyond these sizes vLLM's worker raises, which ends every tenant's replies.
    "stop_token_ids": Using("unbounded", [int], beyond=64),
    "allowed_token_ids": Using("unbounded", [int], beyond=1024),
    "logit_bias": Using("unbounded", ANY, beyond=1024),
    **each("bad_words dry_sequence_breakers", Using("unbounded", [str])),
    "repetition_detection": Using("unbounded", ANY),
    "structured_outputs": _STRUCTURED_OUTPUTS,
    "json_schema": Using("structured_output", ANY, inert=()),
    **each("grammar regex ebnf", Using("grammar", str)),
    "stop_regex": Using("grammar", (str, [str])),
    **each(
        "guided_json guided_regex guided_choice guided_grammar",
        Refused("is no longer read by vLLM, which would ignore it; send `structured_outputs`", owned=True),
    ),
    **each("grammar_lazy grammar_triggers grammar_type preserved_tokens chat_format chat_parser", INTERNAL),
    **each("backend_sampling parse_tool_calls generation_prompt", INTERNAL),
    **each("t_max_predict_ms t_max_prompt_ms", Refused("would make the reply's text depend on load", owned=True)),
    **each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", int),
    **each("reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_message", str),
    **each("include_reasoning separate_reasoning stream_reasoning", bool),
    "reasoning_format": str,
    "use_beam_search": MULTIPLIES,
    "top_logprobs": Using("logprobs", int, inert=(0,)),
    "n_probs": Using("logprobs", int, inert=(0,)),
    "post_sampling_probs": Using("logprobs", bool),
    "logprob_token_ids": Using("logprobs", [int]),
    "prompt_logprobs": Refused("asks for a part of the reply that the gateway does not return", harmless=()),
}
TOKENISING: Json = {
    "truncate_prompt_tokens": Using("moves_prefix", int),
    "truncation_side": {"left", "right"},
    "add_special_tokens": bool,
}
# Templates take any argument, and these engines also hand some on to the tokenizer. So each is named.
TEMPLATE_ARGUMENTS: Json = {
    **each("enable_thinking thinking preserve_thinking clear_thinking drop_thinking", bool),
    **each("reasoning_effort thinking_mode", str),
    "thinking_budget": int,
    "chat_template": RUNS_CODE,
    **each("messages conversation tools documents tokenize padding truncation max_length", REPLACES_PROMPT),
}
