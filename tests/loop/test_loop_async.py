"""`arun`, and async tools from every kind of caller."""

import asyncio
import multiprocessing
import threading

import pytest

from prometheus import AgentRunner, EchoModel, ModelError, ScriptedModel, ToolCall


async def nap():
    await asyncio.sleep(0)
    return "rested"


def using(function, times=1, **options):
    model = ScriptedModel([[ToolCall(function.__name__) for _ in range(times)], "done"])
    return AgentRunner(model, [function], **options)


def results(result):
    return [message.content for message in result.messages if message.role == "tool"]


def test_an_async_tool_works_from_sync_code():
    assert results(using(nap).run("go")) == ["rested"]


def test_an_async_tool_works_in_a_plain_run_inside_an_event_loop():
    async def main():
        return using(nap).run("go")

    assert results(asyncio.run(main())) == ["rested"]


def test_async_tools_keep_one_loop_from_run_to_run():
    async def where():
        return id(asyncio.get_running_loop())

    assert results(using(where).run("go")) == results(using(where).run("go"))


def test_a_turns_async_calls_run_together():
    arrived, both = [], asyncio.Event()

    async def meet():
        arrived.append(1)
        if len(arrived) == 2:
            both.set()
        return await asyncio.wait_for(both.wait(), 20)

    assert results(using(meet, 2).run("go")) == ["true", "true"]


@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit(3), asyncio.CancelledError(), TimeoutError()])
@pytest.mark.parametrize("awaited", [False, True])
def test_whatever_an_async_tool_raises_ends_only_its_call(error, awaited):
    async def fail():
        raise error

    result = asyncio.run(using(fail).arun("go")) if awaited else using(fail).run("go")

    assert result.output == "done"
    assert results(result)[0].startswith("error:")


def test_an_async_tool_may_run_another_agent_either_way():
    async def outer():
        return results(using(nap).run("go")) + results(await using(nap).arun("go"))

    assert results(using(outer, timeout=20).run("go")) == ['["rested","rested"]']


def test_arun_has_async_tools_and_the_listener_on_the_callers_loop():
    loops = []

    async def look():
        loops.append(asyncio.get_running_loop())

    async def listen(event):
        await look()

    async def main():
        return await using(look).arun("go", on_event=listen), asyncio.get_running_loop()

    result, loop = asyncio.run(main())

    assert result.output == "done"
    assert loops == [loop] * 8


def test_a_plain_run_awaits_an_async_listener():
    heard = []

    async def listen(event):
        heard.append(event.type)

    AgentRunner(EchoModel()).run("go", on_event=listen)

    assert heard[-1:] == ["run_finished"]


def test_many_aruns_go_on_at_once():
    barrier = threading.Barrier(50, timeout=20)

    def meet():
        return barrier.wait()

    async def main():
        return await asyncio.gather(*(using(meet).arun("go") for _ in range(50)))

    assert sorted(int(results(each)[0]) for each in asyncio.run(main())) == list(range(50))


def test_arun_raises_what_run_raises():
    with pytest.raises(ModelError, match="unplugged") as caught:
        asyncio.run(AgentRunner(ScriptedModel([OSError("unplugged")])).arun("go"))

    assert caught.value.result.stop_reason == "failed"


def test_cancelling_the_task_stops_the_run_and_its_tool():
    started, cleaned = asyncio.Event(), asyncio.Event()

    async def wait():
        try:
            started.set()
            await asyncio.sleep(60)
        finally:
            cleaned.set()

    async def main():
        task = asyncio.create_task(runner.arun("go"))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.wait_for(cleaned.wait(), 20)

    runner = using(wait)
    asyncio.run(main())

    assert len(runner.model.requests) == 1


def test_a_run_that_a_tool_starts_in_the_background_outlives_a_completed_arun():
    tasks, over = [], asyncio.Event()

    async def later():
        await over.wait()
        return await AgentRunner(EchoModel()).arun("background")

    async def start():
        tasks.append(asyncio.create_task(later()))

    async def main():
        await using(start).arun("go")
        over.set()
        return await tasks[0]

    assert asyncio.run(main()).stop_reason == "completed"


def nested_in_turn():
    async def inner():
        return using(nap).run("go").output

    async def outer():
        return results(await using(inner).arun("go"))

    assert results(using(outer, timeout=10).run("go")) == ['["done"]']


def test_runs_and_aruns_nested_in_turn_do_not_deadlock():
    # In a process of its own, since a deadlock would hold up the async tools of all later tests.
    process = multiprocessing.get_context("spawn").Process(target=nested_in_turn, daemon=True)
    process.start()
    process.join(40)

    assert process.exitcode == 0
