"""Agno, through its class for OpenAI-compatible servers."""

from agno.agent import Agent
from agno.models.openai.like import OpenAILike
from agno.run.agent import RunContentEvent
from toolbox import API_KEY, BASE_URL, TOOLS

model = OpenAILike(id="m", base_url=BASE_URL, api_key=API_KEY)
agent = Agent(model=model, tools=TOOLS, telemetry=False)


def run(prompt):
    return agent.run(prompt).content


def stream(prompt):
    events = agent.run(prompt, stream=True)
    return "".join(event.content or "" for event in events if isinstance(event, RunContentEvent))


async def arun(prompt):
    return (await agent.arun(prompt)).content
