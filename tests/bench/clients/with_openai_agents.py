"""The OpenAI Agents SDK, through its Chat Completions model."""

import asyncio

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from toolbox import API_KEY, BASE_URL, MAX_TURNS, TOOLS

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=BASE_URL, api_key=API_KEY))
agent = Agent(name="bench", model=model, tools=[function_tool(function) for function in TOOLS])
loop = asyncio.new_event_loop()


async def arun(prompt):
    return (await Runner.run(agent, prompt, max_turns=MAX_TURNS)).final_output


async def astream(prompt):
    result = Runner.run_streamed(agent, prompt, max_turns=MAX_TURNS)
    async for _ in result.stream_events():
        pass
    return result.final_output


def run(prompt):
    return Runner.run_sync(agent, prompt, max_turns=MAX_TURNS).final_output


def stream(prompt):
    return loop.run_until_complete(astream(prompt))
