"""LangChain's `create_agent`, through `ChatOpenAI`."""

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from toolbox import API_KEY, BASE_URL, MAX_TURNS, TOOLS

model = ChatOpenAI(model="m", base_url=BASE_URL, api_key=API_KEY, use_responses_api=False)
agent = create_agent(model, [tool(function, parse_docstring=True) for function in TOOLS])
config = {"recursion_limit": 2 * MAX_TURNS}  # A turn is two steps of the graph.


def state(prompt):
    return {"messages": [{"role": "user", "content": prompt}]}


def run(prompt):
    return agent.invoke(state(prompt), config)["messages"][-1].content


def stream(prompt):
    chunks = agent.stream(state(prompt), config, stream_mode="messages")
    return "".join(chunk.content for chunk, source in chunks if source["langgraph_node"] == "model")


async def arun(prompt):
    return (await agent.ainvoke(state(prompt), config))["messages"][-1].content
