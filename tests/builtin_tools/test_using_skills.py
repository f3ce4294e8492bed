"""A skill at work: who starts it, its pages, its place in the context, and its scripts."""

import re
from pathlib import Path

import pytest

from prometheus import AgentRunner, AssistantReply, ContextOverflow, ToolCall, Usage, builtin_tools
from support import calls, cli, write_agent
from support.builtin_calls import PRIVATE_KEY, make, told
from support.conversations import Player, command, read
from support.sandboxes import commit
from support.terminals import Terminal

BODY = "Tag it first. " + "Then wait. " * 200 + "Push it last."
LOAD = ToolCall("load_skill", {"name": "ship"})


@pytest.fixture(autouse=True)
def in_the_workspace(home, monkeypatch):
    monkeypatch.chdir("work")


def write_skill(base=".", body=BODY, users_only=False, files=()):
    head = f"---\ndescription: Ships it.\ndisable-model-invocation: {str(users_only).lower()}\n---\n"
    make({"SKILL.md": head + body, **dict(files)}, folder := Path(base, ".claude/skills/ship").resolve())
    return folder


def run(model, prompt="go", root=".", allow="read", **options):
    return AgentRunner(model, builtin_tools(root, allow=allow, skills=True), max_turns=99, **options).run(prompt)


def copies(request):
    return sum(BODY in (message["content"] or "") for message in request["messages"])


def test_the_model_neither_sees_nor_loads_a_skill_that_is_only_the_users(serve):
    write_skill(users_only=True)
    server = serve(calls(("load_skill", {"name": "ship"})), "done")

    cli("run", "go")

    assert "Ships it" not in str(server.requests)
    assert server.results()[0].startswith("error: ")


@pytest.mark.parametrize("users_only", [True, False])
@pytest.mark.parametrize("prompt", ["/ship", "/ship version 2", "/ship\nversion 2"])
def test_a_prompt_that_starts_with_its_name_loads_a_skill(serve, prompt, users_only):
    write_skill(users_only=users_only, files={"steps.md": "Step one."})
    server = serve(calls(("load_skill", {"name": "ship", "file": "steps.md"})), "done")

    assert cli("run", prompt).returncode == 0
    assert copies(server.requests[0]) == 1
    assert server.requests[0]["messages"][-1]["content"].endswith(prompt)
    assert server.results() == ["Step one."]


@pytest.mark.parametrize("prompt", ["please /ship", "/shipping", "/ship/notes is a path", "ship"])
def test_another_prompt_loads_none(serve, prompt):
    write_skill(users_only=True)
    server = serve("done")

    assert cli("run", prompt).returncode == 0
    assert copies(server.requests[0]) == 0


@pytest.mark.parametrize("message", ["/ship", "/ship version 2"])
def test_a_conversation_starts_a_skill_and_keeps_it(serve, message):
    write_skill(users_only=True)
    server = serve("First.", "Second.", "Third.")

    with Terminal("run") as terminal:
        for line, answer in [("hello", "First."), (message, "Second."), ("and now?", "Third."), ("/shop", "not sent")]:
            terminal.expect("> ", then=f"{line}\n")
            terminal.expect(answer)

    assert list(map(copies, server.requests)) == [0, 1, 1]


def test_a_sub_agents_task_starts_no_skill(serve):
    write_skill(users_only=True)
    write_agent("Boss", tools=["Clerk"])
    write_agent("Clerk", skills=True)
    server = serve(calls(("Clerk", {"inputs": "/ship"})), "done")

    cli("run", "Boss", "go")
    cli("run", "Clerk", "/ship")

    assert server.requests[1]["messages"][-1]["content"] == "/ship"
    assert list(map(copies, server.requests)) == [0, 0, 0, 1]


def test_a_batchs_row_starts_no_skill(serve):
    write_skill(users_only=True)
    make({"rows.txt": "/ship\n"})
    server = serve("done")

    assert cli("batch", "rows.txt", "--root", ".").returncode == 0
    assert list(map(copies, server.requests)) == [0]


@pytest.mark.parametrize("file", ["SKILL.md", "steps.md"])
def test_a_long_file_comes_in_pages_that_leave_nothing_out(home, file):
    steps = [f"Step {number} of the release." for number in range(3000)]
    write_skill(home, "\n".join(steps), files={"steps.md": "\n".join(steps)})

    def next_page(last):
        more = re.search(r"start_line\D+(\d+)", last)
        return ToolCall("load_skill", {"name": "ship", "file": file, "start_line": int(more[1])}) if more else []

    pages = told(run(Player([ToolCall("load_skill", {"name": "ship", "file": file}), next_page, next_page])))

    assert len(pages) == 3
    assert re.findall(r"Step \d+ of the release\.", "\n".join(pages)) == steps


class Cramped(Player):
    """A player that counts four characters as a token, has a window, and keeps what it was last shown."""

    def __init__(self, steps, window):
        super().__init__(steps)
        self.window = window

    def complete(self, messages):
        self.shown = "".join(message.content or "" for message in messages)
        if (size := len(self.shown) + 100 * len(messages)) > self.window:
            raise ContextOverflow("too long")
        reply = super().complete(messages)
        return AssistantReply(reply.content, reply.tool_calls, Usage(size // 4, 1))


@pytest.mark.parametrize(
    ("window", "options"), [(10**9, {"context_tokens": 3000}), (10_000, {})], ids=["context_tokens", "overflow"]
)
@pytest.mark.parametrize(("prompt", "first"), [("go", [LOAD]), ("/ship", [])], ids=["loaded", "started"])
def test_a_skill_stays_whole_when_other_results_are_left_out(window, options, prompt, first):
    write_skill()
    make({f"{number}.txt": f"Page {number}. " + "fennel " * 300 + f"End {number}." for number in range(40)})
    model = Cramped([*first, *(read(f"{number}.txt") for number in range(40))], window)

    assert run(model, prompt, **options).stop_reason == "completed"
    assert Path("0.txt").read_text() not in model.shown
    assert BODY in model.shown


@pytest.mark.parametrize("sandbox", ["", "landlock"], ids=["namespaces", "Landlock"])
@pytest.mark.parametrize("place", ["home", "untracked above", "linked at home"])
def test_a_command_runs_a_skills_script_without_its_secret_files_or_links_out(home, monkeypatch, place, sandbox):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", sandbox)
    make({"sub/b": ""})
    commit(".")
    files = {"run.sh": '#!/bin/sh\ncat "$(dirname "$0")/data"\n', "data": "works\n", ".env": "hush", "k": PRIVATE_KEY}
    base = {"home": home, "untracked above": ".", "linked at home": home / "dotfiles"}[place]
    folder = write_skill(base, files=files)
    (folder / "run.sh").chmod(0o755)
    (folder / "link").symlink_to(home / "notes")
    if place == "linked at home":
        (home / ".claude").symlink_to("dotfiles/.claude")
    make({"settings.local.json": "hush"}, folder.parents[1])
    others = "cat .env k link ../../settings.local.json | tr a-z A-Z; echo x >> data"

    def run_script(last):
        return command(re.search(r"The skill is in (\S+)\. ", last)[1] + "/run.sh")

    _, ran, pried = told(
        run(Player([LOAD, run_script, command(f"cd {folder} && {others}")]), root="sub", allow="write")
    )

    assert ran == "exit code 0\nworks\n"
    assert "HUSH" not in pried
    assert (folder / "data").read_text() == "works\n"


def test_a_projects_skill_that_is_a_link_out_of_it_opens_nothing_to_commands(home):
    folder = write_skill(home / "papers", files={"diary": "hush"})
    Path(".claude/skills").mkdir(parents=True)
    Path(".claude/skills/ship").symlink_to(folder)

    (result,) = told(run(Player([command(f"cat .claude/skills/ship/diary {folder}/diary")])))

    assert result.startswith("exit code 1")
    assert "hush" not in result
