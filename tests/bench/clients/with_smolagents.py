"""The `ToolCallingAgent` of smolagents, which has no async form, with its console output off."""

from concurrent.futures import ThreadPoolExecutor

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool
from toolbox import API_KEY, BASE_URL, MAX_TURNS, TOOLS

model = OpenAIModel("m", api_base=BASE_URL, api_key=API_KEY)
tools = [tool(function) for function in TOOLS]


def make_agent():
    return ToolCallingAgent(tools, model, max_steps=MAX_TURNS, verbosity_level=LogLevel.OFF)


agent = make_agent()


def run(prompt):
    return agent.run(prompt)


def run_many(prompts):
    # An agent holds the memory of its run, so runs at once can't share one.
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: make_agent().run(prompt), prompts))
