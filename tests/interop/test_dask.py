"""`map` on a Dask cluster of two worker processes."""

import itertools
import os
from dataclasses import dataclass

import distributed
import pytest

from prometheus import AgentRunner, AssistantReply, EchoModel, Journal, OpenAIModel, ToolCall
from support import DEAD_URL, ModelServer, Raw, calls


@pytest.fixture(scope="module")
def executor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", DEAD_URL)
        for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
            patch.delenv(name)
        cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
        with cluster, distributed.Client(cluster) as client:
            yield client.get_executor(pure=False)


def test_runs_spread_over_two_processes_and_come_back_in_order(executor):
    @dataclass
    class Place:
        prompt: str
        process: int

    def process_id() -> int:
        return os.getpid()

    def reply(request):
        prompt, last = request["messages"][1]["content"], request["messages"][-1]
        if prompt == "7":
            return Raw({"error": {"message": "not this one"}}, 400)
        if last["role"] == "tool":
            return calls(("final_answer", {"prompt": prompt, "process": int(last["content"])}))
        return calls(("process_id", {}))

    server, prompts = ModelServer([reply]), [str(number) for number in range(40)]
    runner = AgentRunner(OpenAIModel("m", server.url), [process_id], output_type=Place)
    try:
        results = list(runner.map(prompts, concurrency=100, executor=executor))
    finally:
        server.close()

    failed = results.pop(7)
    assert failed.stop_reason == "failed"
    assert "not this one" in failed.error
    assert [result.output.prompt for result in results] == prompts[:7] + prompts[8:]
    assert len({result.output.process for result in results} - {os.getpid()}) == 2


def test_workers_share_a_journal_and_their_runs_can_be_resumed_here(executor, tmp_path):
    class Model:
        def complete(self, messages):
            return AssistantReply("done") if len(messages) > 1 else AssistantReply(tool_calls=[ToolCall("spark")])

    def spark() -> str:
        return "ember"

    journal = Journal(tmp_path / "journal.db")

    results = list(AgentRunner(Model(), [spark], max_turns=1, journal=journal).map(["same"] * 10, executor=executor))

    assert [run["status"] for run in journal.runs()] == ["max_turns"] * 10
    assert AgentRunner(Model(), [spark], journal=journal).resume(results[0].run_id).output == "done"


def test_prompts_are_taken_lazily(executor):
    results = AgentRunner(EchoModel()).map(map(str, itertools.count()), concurrency=4, executor=executor)

    assert [result.output for result in itertools.islice(results, 5)] == list("01234")
    results.close()
