import json

import litellm
from cases import answer_with, echo

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "echo", "description": echo.__doc__, "parameters": SCHEMA}}]
PROVIDERS = {"chat": ("openai", "/v1"), "responses": ("openai/responses", "/v1"), "messages": ("anthropic", "")}


async def run(case):
    provider, path = PROVIDERS[case.route]
    settings = {"model": f"{provider}/{case.model}", "api_base": case.url + path, "api_key": case.key}
    if case.route == "responses":
        # Otherwise LiteLLM asks for a plain reply from a model that it does not know, and imitates a stream.
        litellm.register_model({case.model: {"litellm_provider": "openai", "supports_native_streaming": True}})
    messages = [{"role": "user", "content": case.prompt}]
    for _ in range(4):
        reply = await litellm.acompletion(messages=messages, tools=TOOLS, stream=case.stream, **settings)
        if case.stream:
            reply = litellm.stream_chunk_builder([chunk async for chunk in reply])
        message = reply.choices[0].message
        messages.append(message.model_dump())
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = echo(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
    return message.content


answer_with(run)
