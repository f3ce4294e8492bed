"""Pydantic AI, through its Chat Completions model."""

import asyncio

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from toolbox import API_KEY, BASE_URL, MAX_TURNS, TOOLS

model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=BASE_URL, api_key=API_KEY))
agent = Agent(model, tools=TOOLS)
Agent.instrument_all(False)
limits = UsageLimits(request_limit=MAX_TURNS)
loop = asyncio.new_event_loop()


async def arun(prompt):
    return (await agent.run(prompt, usage_limits=limits)).output


async def astream(prompt):
    async with agent.run_stream(prompt, usage_limits=limits) as result:
        return "".join([text async for text in result.stream_text(delta=True)])


def run(prompt):
    return agent.run_sync(prompt, usage_limits=limits).output


def stream(prompt):
    return loop.run_until_complete(astream(prompt))
