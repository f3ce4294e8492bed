"""Agent folders: what config.json says, what gets loaded, and how mistakes are reported."""

import copy
import itertools
import json
import pickle
import random
import re
import sys
from pathlib import Path

import pytest

import prometheus
from prometheus import AgentRunner, EchoModel, ScriptedModel, ToolCall, load_agents
from support import calls, cli, write_agent

ANSWER = "from dataclasses import dataclass\n@dataclass\nclass Answer:\n    content: str\n"


def offered(server):
    return [each["function"]["name"] for each in server.requests[-1].get("tools", ())]


def refusal(name="A"):
    """The one line with which running the agent is refused."""
    done = cli("run", name, "hi", "--model", "echo")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done
    return done.stderr


def test_load_agents_maps_names_to_runners():
    write_agent("B")
    (write_agent("folder") / "config.json").write_text('{"name": "A"}')
    Path("agents_config/README.md").write_text("Not an agent.")

    agents = load_agents(model=EchoModel())

    assert sorted(agents) == ["A", "B"]
    assert isinstance(agents["A"], AgentRunner)
    assert agents["A"].run("hi").output == "hi"
    assert agents.get("folder") is None
    with pytest.raises(KeyError, match="'A'"):
        agents["folder"]


def test_the_folders_and_the_suffix_can_have_other_names():
    write_agent("A", project="app", tools=["words"])
    Path("app/agents_config").rename("app/crew")
    Path("app/gear").mkdir()
    Path("app/gear/words.srv.py").write_text(
        "from agents.mcp import MCPServerStdio\ns = MCPServerStdio({'command': 'unused'}, name='words')"
    )

    assert load_agents("app", "crew", "gear", ".srv.py", model=EchoModel())["A"].name == "A"


def test_root_is_the_workspace_of_loaded_agents():
    write_agent("A", tools=["read_file"])
    Path("work").mkdir()
    Path("work/note").write_text("inside")
    model = ScriptedModel([ToolCall("read_file", {"path": "note"}), "done"])

    assert "inside" in load_agents(model=model, root="work")["A"].run("go").messages[-2].content


def test_every_key_is_optional(serve):
    server = serve("fine")
    (write_agent("A", "Speak up.") / "config.json").write_text("{}")

    assert cli("run", "A", "hi").stdout == "fine\n"
    assert server.requests[0]["messages"][0] == {"role": "system", "content": "Speak up."}
    assert offered(server) == []


@pytest.mark.parametrize("key", ["name", "tools", "tools_config", "inputs_description", "model", "strategy_name"])
def test_null_means_that_a_key_is_not_set(key):
    (write_agent("A") / "config.json").write_text(json.dumps({key: None}))

    assert cli("run", "A", "hi", "--model", "echo").stdout == "hi\n"


def test_a_blank_prompt_sends_no_system_message(serve):
    server = serve("fine")
    write_agent("A", " \n")

    cli("run", "A", "hi")

    assert server.requests[0]["messages"] == [{"role": "user", "content": "hi"}]


def test_files_may_be_saved_as_windows_saves_them(serve):
    server = serve('{"content": "é"}')
    folder = write_agent("A", return_type="Answer")
    (folder / "return_type.py").write_text(ANSWER)
    (folder / "prompt.md").write_text("Déjà\nvu", "utf-8")
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))

    assert json.loads(cli("run", "A", "hi").stdout) == {"content": "é"}
    assert server.requests[0]["messages"][0]["content"].startswith("Déjà\nvu")


def test_comments_and_trailing_commas_never_change_a_string():
    chance, path = random.Random(5), write_agent("A") / "config.json"
    pieces = ["//", "/*", "*/", ",]", ", }", '"', "\\", "\n", "http://x", "é", " "]
    noise = ["", ' // a "quote, ]\n', '/* " // \n */', "\n", "/**/"]
    for _ in range(100):
        text = "<" + "".join(chance.choices(pieces, k=6)) + ">"
        tokens = ["{", '"inputs_description"', ":", json.dumps(text), ",", '"tools":[', '"http"', ",", "]", ",", "}"]
        path.write_text("".join(token + chance.choice(noise) for token in tokens))

        assert load_agents(model=EchoModel())["A"].description == text


def test_model_and_params_reach_the_server_and_flags_override_them(serve):
    server = serve("fine")
    write_agent("A", model="own", params={"temperature": 0.5, "seed": 1, "headers": {"X-Team": "red"}})

    cli("run", "A", "hi")
    cli("run", "A", "hi", "--model-name", "other", "--param", "seed=2")

    assert [(r["model"], r["temperature"], r["seed"]) for r in server.requests] == [("own", 0.5, 1), ("other", 0.5, 2)]
    assert server.headers[0]["X-Team"] == "red"
    assert "headers" not in server.requests[0]


@pytest.mark.parametrize(("config", "sent"), [({}, None), ({"api_key_env": "OWN_KEY"}, "Bearer own-key-123")])
def test_an_agents_own_server_gets_only_its_own_key(serve, monkeypatch, config, sent):
    own, usual = serve("own"), serve("usual")
    monkeypatch.setenv("OPENAI_API_KEY", "usual-key-123")
    monkeypatch.setenv("OWN_KEY", "own-key-123")
    write_agent("A", base_url=own.url, **config)

    assert cli("run", "A", "hi", "--base-url", usual.url).stdout == "own\n"
    assert own.headers[0]["Authorization"] == sent


@pytest.mark.parametrize(
    ("tools", "names"),
    [
        (["shell", "read_file"], {"run_command", "read_file"}),
        (["filesystem", "list_dir"], {"read_file", "write_file", "edit_file", "list_dir", "search_files"}),
        (["http", "B", "B"], {"http_get", "B"}),
        (["*"], {"B"}),
    ],
)
def test_an_agent_has_only_what_it_lists(serve, tools, names):
    server = serve("fine")
    write_agent("A", tools=tools)
    write_agent("B")
    write_agent("Boss", tools=["A"])

    cli("run", "A", "hi")

    assert sorted(offered(server)) == sorted(names)


@pytest.mark.parametrize("guarded", ["list_dir", "filesystem"])
def test_needs_approval_takes_a_tool_or_its_group(serve, guarded):
    serve(calls(("list_dir", {"path": "."})), "done")
    write_agent("A", tools=["filesystem"], needs_approval=[guarded])

    assert cli("run", "A", "hi").returncode == 4


def test_a_flag_overrides_the_folders_limit(serve):
    server = serve(calls(("list_dir", {"path": "."})))
    write_agent("A", tools=["list_dir"], max_turns=1)

    assert (cli("run", "A", "hi").returncode, len(server.requests)) == (3, 1)
    assert (cli("run", "A", "hi", "--max-turns", 2).returncode, len(server.requests)) == (3, 3)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"tool": []}, ["'tool'", "'tools'"]),
        ({"tools": ["read_fiel"]}, ["read_fiel", "mean 'read_file'"]),
        ({"tools": "shell"}, ["tools"]),
        ({"max_turns": "many"}, ["max_turns"]),
        ({"max_turns": 0}, ["max_turns"]),
        ({"timeout": -1}, ["timeout"]),
        ({"token_budget": -1}, ["token_budget"]),
        ({"allow": "all"}, ["allow", "write"]),
        ({"prompt_file": "promt.md"}, ["promt.md", "mean 'prompt.md'"]),
        ({"strategy_name": "planwatcher"}, ["mean 'plan_watcher'"]),
        ({"tools": ["shell"], "needs_approval": ["run_comand"]}, ["run_comand", "mean 'run_command'"]),
        ({"tools_config": {"WebSearch": {}}}, ["mean 'WebSearchTool'"]),
        ({"tools_config": {"WebSearchTool": {}}}, ["Responses"]),
        ({"api_key_env": "NO_SUCH_KEY"}, ["NO_SUCH_KEY"]),
        ({"base_url": "127.0.0.1:0"}, ["127.0.0.1:0", "http"]),
        ({"params": {"api": "chatt"}}, ["chatt"]),
        ({"params": {"headers": "X-Team: red"}}, ["headers"]),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_with_its_file(config, words):
    write_agent("A", **config)

    done = cli("run", "A", "hi")

    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done
    assert [word for word in ["config.json", *words] if word not in done.stderr] == []


def test_a_foreign_key_is_ignored_with_a_warning():
    write_agent("A", owner="me")

    done = cli("run", "A", "hi", "--model", "echo")

    assert (done.stdout, done.stderr.count("owner")) == ("hi\n", 1)


@pytest.mark.parametrize(
    ("file", "content", "pattern"),
    [
        ("config.json", b'{\n/* two\nlines */\n"name": "A"\n"tools": []}', "line 5"),
        ("config.json", b"", "line 1"),
        ("config.json", b"[]", "object"),
        ("config.json", "{}".encode("utf-16"), "UTF-8"),
        ("prompt.md", "café".encode("cp1252"), "UTF-8"),
        ("return_type.py", b"\nclass Answer(:", "line 2"),
        ("return_type.py", b"\n\nimport no_such_package", "line 3.*no_such_package"),
        ("return_type.py", b"import sys\nsys.exit('no token')", "line 2.*no token"),
        ("return_type.py", ANSWER.replace("Answer", "Answers").encode(), "mean 'Answers'"),
        ("return_type.py", ANSWER.replace("str", "'Missing'").encode(), "Missing"),
        ("return_type.py", b"class Answer: pass", "Answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_and_spares_other_agents(file, content, pattern):
    (write_agent("A", return_type="Answer") / file).write_bytes(content)
    write_agent("Boss", tools=["A"])
    write_agent("Other")

    assert cli("run", "Other", "hi", "--model", "echo").stdout == "hi\n"
    for name in ("A", "Boss"):
        assert re.search(f"A.{file}.*{pattern}", refusal(name))


@pytest.mark.parametrize("content", [None, "", "\r\n  \n"])
def test_an_absent_or_empty_return_type_file_means_text(content):
    folder = write_agent("A", return_type="Answer")
    if content is not None:
        (folder / "return_type.py").write_text(content)

    assert cli("run", "A", "hi", "--model", "echo").stdout == "hi\n"


def test_folders_may_define_classes_of_the_same_name():
    source = "from __future__ import annotations\nfrom typing import TypedDict\n"
    source += "class Part(TypedDict):\n    {}: int\nclass Answer(TypedDict):\n    part: Part\n"
    for name, key in [("a-b", "x"), ("a_b", "y")]:
        (write_agent(name, return_type="Answer") / "return_type.py").write_text(source.format(key))
    agents = dict(load_agents(model=ScriptedModel(['{"part": {"x": 1}}', '{"part": {"y": 2}}'])))

    assert [agents[name].run("go").output for name in ("a-b", "a_b")] == [{"part": {"x": 1}}, {"part": {"y": 2}}]


NESTED_ANSWER = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Part:
    {key}: int

@dataclass
class Answer:
    part: Part
"""


def agent_with_a_part(project, name, key):
    """A loaded agent whose answer has a nested type with the one field `key`."""
    folder = write_agent(name, project=project, return_type="Answer")
    (folder / "return_type.py").write_text(NESTED_ANSWER.format(key=key))
    model = ScriptedModel([json.dumps({"part": {key: 1}})] * 3)
    return load_agents(project, model=model)[name]


lookalike_folders = pytest.mark.parametrize(
    ("first", "second"),
    [
        (("app", "my-agent"), ("app", "my_agent")),
        (("app", "my agent"), ("app", "my.agent")),
        (("my-app", "A"), ("my_app", "A")),
        (("my/app", "A"), ("my_app", "A")),
    ],
    ids=["hyphen", "space and dot", "projects", "nested project"],
)


@lookalike_folders
def test_a_copy_of_an_agent_keeps_its_own_types_beside_a_folder_of_a_like_name(first, second):
    runner = agent_with_a_part(*first, key="x")
    agent_with_a_part(*second, key="y")

    result = copy.copy(runner).run("go")

    assert result.stop_reason == "completed"
    assert vars(result.output.part) == {"x": 1}


@lookalike_folders
def test_an_answer_can_be_pickled_beside_a_folder_of_a_like_name(first, second):
    output = agent_with_a_part(*first, key="x").run("go").output
    agent_with_a_part(*second, key="y")

    assert pickle.loads(pickle.dumps(output)) == output


@pytest.mark.parametrize(("links", "path"), [("AA", "A -> A"), ("ABCA", "A -> B -> C -> A"), ("ABCB", "B -> C -> B")])
def test_a_cycle_shows_its_path(links, path):
    for name, tool in itertools.pairwise(links):
        write_agent(name, tools=[tool])

    assert path in refusal()


def test_two_folders_with_one_name_are_both_named():
    write_agent("First")
    (write_agent("Second") / "config.json").write_text('{"name": "First"}')

    assert re.search("First.config.json.*Second.config.json", refusal("First"))


def test_a_folder_without_its_config_says_what_is_missing():
    folder = write_agent("A")
    (folder / "config.json").rename(folder / "config.json.txt")
    write_agent("Other")

    assert "config.json" in refusal()
    assert "config.json" in cli("check", "--model", "echo").stdout


@pytest.mark.parametrize("words", [["Reviwer"], ["reviewer"], ["Reviwer", "the last commit"]])
def test_a_misspelt_agent_is_an_error_and_not_a_prompt(words):
    write_agent("Reviewer")

    done = cli("run", *words, "--model", "echo")

    assert (done.returncode, done.stdout) == (2, "")
    assert "mean 'Reviewer'" in done.stderr


@pytest.mark.parametrize("words", [["hello"], ["Plain", "hello"], ["hello", "--root", ".", "--project", "elsewhere"]])
def test_no_file_is_executed_that_the_run_does_not_need(words):
    trap = "open('executed', 'w').close()"
    (write_agent("Typed", return_type="Answer") / "return_type.py").write_text(trap)
    write_agent("Plain", tools=["filesystem"], needs_approval=["write_file"])
    for folder in ("mcp_servers", "elsewhere"):
        Path(folder).mkdir()
    for name in ("a_mcp_server.py", "a_tools.py"):
        Path("mcp_servers", name).write_text(trap)

    assert cli("run", *words, "--model", "echo").stdout == "hello\n"
    assert not Path("executed").exists()


def test_run_agent_is_run(monkeypatch, capsys):
    write_agent("A")
    monkeypatch.setattr(sys, "argv", ["run_agent", "A", "hi", "--model", "echo"])

    assert (prometheus.run_agent(), capsys.readouterr().out) == (0, "hi\n")
