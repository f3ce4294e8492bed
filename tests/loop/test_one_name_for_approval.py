"""One name that is given as `needs_approval` is one name, and not a list of letters."""

from pathlib import Path

import pytest

from prometheus import AgentRunner, ConfigError, ScriptedModel, ToolCall
from support import calls, cli, write_agent


def test_in_the_library_it_guards_that_tool_and_no_other():
    ran = []

    def refund():
        ran.append("refund")

    def r():
        ran.append("r")

    model = ScriptedModel([ToolCall("r", {}), ToolCall("refund", {}), "done"])

    result = AgentRunner(model, [refund, r], needs_approval="refund").run("go")

    assert (result.stop_reason, ran) == ("needs_approval", ["r"])


def test_an_unknown_one_is_named_whole():
    def refund():
        """Pay back."""

    with pytest.raises(ConfigError, match="'refunds'"):
        AgentRunner(ScriptedModel(["done"]), [refund], needs_approval="refunds").run("go")


@pytest.mark.parametrize("name", ["write_file", "filesystem"])
def test_in_config_json_it_guards_a_tool_or_a_group(serve, name):
    serve(calls(("write_file", {"path": "a", "content": "new"})), "done")
    write_agent("A", tools=["filesystem"], needs_approval=name)

    assert (cli("run", "A", "go").returncode, Path("a").exists()) == (4, False)
