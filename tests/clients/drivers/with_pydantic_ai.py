from cases import answer_with, echo
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


async def run(case):
    if case.route == "messages":
        model = AnthropicModel(case.model, provider=AnthropicProvider(base_url=case.url, api_key=case.key))
    else:
        kind = OpenAIChatModel if case.route == "chat" else OpenAIResponsesModel
        model = kind(case.model, provider=OpenAIProvider(base_url=f"{case.url}/v1", api_key=case.key))
    agent = Agent(model, instructions="Be brief.", tools=[echo])
    if not case.stream:
        return (await agent.run(case.prompt)).output
    async with agent.run_stream(case.prompt) as result:
        return "".join([text async for text in result.stream_text(delta=True)])


answer_with(run)
