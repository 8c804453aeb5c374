from cases import answer_with, echo
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI


async def run(case):
    settings = {"model": case.model, "api_key": case.key}
    if case.route == "messages":
        model = ChatAnthropic(base_url=case.url, **settings)
    else:
        model = ChatOpenAI(base_url=f"{case.url}/v1", use_responses_api=case.route == "responses", **settings)
    agent, task = create_agent(model, [echo]), {"messages": [{"role": "user", "content": case.prompt}]}
    if not case.stream:
        return (await agent.ainvoke(task))["messages"][-1].text
    return "".join([chunk.text async for chunk, _ in agent.astream(task, stream_mode="messages")])


answer_with(run)
