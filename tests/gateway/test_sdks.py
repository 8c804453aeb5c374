"""The official SDKs through a real gateway process, for a plain tenant and for a padded one."""

import json

import anthropic
import openai
import pytest

from tests.support.processes import serving, write_policy
from tests.support.scripted import CALLS, SAID, THOUGHT, Scripted, use_tools
from tests.support.world import FAST, policy
from tools.servers import gateway

RULES = {"caching": {"unsalted_caches": "allowed"}, "scheduling": {"sensitive_tenants": "shared"}, "timing": FAST}
ASK = {"model": "simulated", "messages": [{"role": "user", "content": "scripted"}], "max_tokens": 64}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdks")
    with (
        serving(Scripted(use_tools)) as engine,
        gateway(write_policy(folder, policy(RULES, sensitive=True), engine)) as server,
    ):
        yield server.url


@pytest.fixture(params=["prober-key", "victim-key"], ids=["plain", "padded"])
def key(request):
    return request.param


@pytest.mark.parametrize("stream", [True, False])
def test_openai_parallel_tool_calls(url, key, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for _, name, _ in CALLS]
    if stream:
        with client.chat.completions.stream(**ASK, tools=tools, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = client.chat.completions.create(**ASK, tools=tools)
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content, reply.usage.total_tokens) == (SAID, THOUGHT, 29)
    assert [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    assert client.chat.completions.create(**ASK | {"messages": [*ASK["messages"], message, *results]}).choices


@pytest.mark.parametrize("stream", [True, False])
def test_anthropic_parallel_tool_calls(url, key, stream):
    client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
    tools = [{"name": name, "input_schema": {"type": "object"}} for _, name, _ in CALLS]
    if stream:
        with client.messages.stream(**ASK, tools=tools) as events:
            reply = events.get_final_message()
    else:
        reply = client.messages.create(**ASK, tools=tools)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.usage.input_tokens, reply.usage.output_tokens) == (THOUGHT, SAID, 9, 20)
    assert [(call.id, call.name, json.dumps(call.input, ensure_ascii=False)) for call in calls] == CALLS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    turns = [*ASK["messages"], {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert (
        client.messages.count_tokens(model="simulated", messages=[{"role": "user", "content": "hi"}]).input_tokens > 0
    )
    assert client.messages.create(**ASK | {"messages": turns}).stop_reason == "tool_use"


def test_the_other_routes(url, key):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    plain = client.responses.create(model="simulated", input="hello", max_output_tokens=16)
    with client.responses.stream(model="simulated", input="hello", max_output_tokens=16) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text == events.get_final_response().output_text == plain.output_text != ""
    ask = {"model": "simulated", "prompt": "hello", "max_tokens": 5}
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(**ask, stream=True))
    assert streamed == client.completions.create(**ask).choices[0].text
    assert len(client.embeddings.create(model="simulated", input=["a"]).data[0].embedding) == 2
    assert [model.id for model in client.models.list()] == [client.models.retrieve("simulated").id]
    assert [model.id for model in anthropic.Anthropic(base_url=url, api_key=key).models.list()] == ["simulated"]


def test_errors_are_the_sdks_own(url):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").chat.completions.create(**ASK)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic.Anthropic(base_url=url, api_key="prober-key").messages.create(**ASK | {"model": "other"})
