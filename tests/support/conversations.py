"""A model whose next call may depend on what it was last told, and short names for the file tools' calls."""

from prometheus import AgentRunner, AssistantReply, ToolCall, builtin_tools
from support.builtin_calls import told


def read(path, start_line=1, end_line=None):
    lines = {"start_line": start_line} | ({"end_line": end_line} if end_line else {})
    return ToolCall("read_file", {"path": path, **lines})


def write(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


def edit(path, old, new):
    return ToolCall("edit_file", {"path": path, "old": old, "new": new})


def command(text):
    return ToolCall("run_command", {"command": text})


class Player:
    """Plays a step a turn: a call, a list of calls, or a function from the last message's text to either."""

    def __init__(self, steps):
        self.steps = iter(steps)

    def complete(self, messages):
        step = next(self.steps, None)
        if step is None:
            return AssistantReply("done")
        step = step(messages[-1].content) if callable(step) else step
        return AssistantReply(tool_calls=step if isinstance(step, list) else [step])


def converse(*steps, root=".", allow="read", history=(), **options):
    """The result of a run that plays these steps with the built-in tools."""
    runner = AgentRunner(Player(steps), builtin_tools(root, allow=allow), max_turns=len(steps) + 1, **options)
    return runner.run("go", history=history)


def play(*steps, **options):
    """What the model is told in such a run, which must ask for no approval."""
    result = converse(*steps, **options)
    assert result.stop_reason == "completed", result.error
    return told(result)
