from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from cases import answer_with, echo
from openai import AsyncOpenAI


async def run(case):
    kind = OpenAIChatCompletionsModel if case.route == "chat" else OpenAIResponsesModel
    model = kind(case.model, AsyncOpenAI(base_url=f"{case.url}/v1", api_key=case.key))
    agent = Agent(name="echoer", instructions="Be brief.", model=model, tools=[function_tool(echo)])
    if not case.stream:
        return (await Runner.run(agent, case.prompt)).final_output
    result = Runner.run_streamed(agent, case.prompt)
    events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


answer_with(run)
