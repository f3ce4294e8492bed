"""Prometheus, as a library."""

import os

from toolbox import API_KEY, BASE_URL, MAX_TURNS, TOOLS

from prometheus import AgentRunner, OpenAIModel

model = OpenAIModel("m", base_url=BASE_URL, api_key=API_KEY, api=os.environ.get("BENCH_API"))
runner = AgentRunner(model, tools=TOOLS, max_turns=MAX_TURNS)


def answer(result):
    return result.output if result.stop_reason == "completed" else f"stopped: {result.stop_reason}"


def run(prompt):
    return answer(runner.run(prompt))


def stream(prompt):
    return answer(runner.run(prompt, on_event=lambda event: None))


def run_many(prompts):
    return [answer(result) for result in runner.map(prompts, concurrency=200)]
