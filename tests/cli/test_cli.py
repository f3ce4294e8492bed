"""`run` without a terminal: arguments, flags, streams, logs and exit codes."""

import base64
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import prometheus
from support import Raw, calls, cli, spawn, until, write_agent

LOOK = calls(("list_dir", {"path": "."}))
READERS, WRITERS = {"read_file", "list_dir", "search_files"}, {"write_file", "edit_file"}


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def offered(server):
    return {each["function"]["name"] for each in server.requests[-1].get("tools", ())}


def last_result(server):
    return server.requests[-1]["messages"][-1]["content"]


def test_piped_there_is_only_the_answer_exactly_as_it_came(serve):
    serve({**LOOK, "content": "Let me look."}, "é\x1b[1m\tdone")

    process = spawn("run", "go", env={**os.environ, "PYTHONIOENCODING": "ascii"}, text=False)

    assert process.communicate(timeout=60) == ("é\x1b[1m\tdone\n".encode(), b"")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        (["run", "--model", "echo", "A", "--yes", "hi"], "hi"),
        (["--model", "echo", "run", "hi"], "hi"),
        (["run", "--model=ECHO", "--", "--help"], "--help"),
        (["run", "--model", "echo", "- a list item"], "- a list item"),
    ],
    ids=str,
)
def test_flags_and_words_come_in_any_order(words, prompt):
    write_agent("A")

    assert cli(*words).stdout == prompt + "\n"


@pytest.mark.parametrize(
    "flags",
    ["--project check", "--project run", "--root init", "--session runs", "--system show", "-v --session undo --yes"],
)
def test_a_flags_value_is_not_taken_for_the_command(flags):
    for folder in ("check", "run", "init"):
        Path(folder).mkdir()

    done = cli(*flags.split(), "run", "hi", "--model", "echo")

    assert (done.returncode, done.stdout) == (0, "hi\n")


def test_the_runs_of_a_project_that_is_named_like_a_command_can_be_listed():
    Path("run").mkdir()
    cli("run", "steal the fire", "--model", "echo", "--project", "run")

    done = cli("--project", "run", "runs")

    assert "steal the fire" in done.stdout


def test_a_flags_value_does_not_stand_in_for_a_misspelt_command():
    Path("init").mkdir()

    done = cli("--project", "init", "init2", "A")

    assert done.returncode == 2
    assert "unknown command" in done.stderr


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        (["-"], "pipé"),
        (["sum up", "-"], "sum up\n\npipé"),
        (["A", "-"], "pipé"),
        (["A", "b", "-"], "b\n\npipé"),
        (["b"], "b"),
    ],
)
def test_standard_input_is_read_only_for_a_last_dash(monkeypatch, words, prompt):
    write_agent("A")
    pipe_in(monkeypatch, "pipé".encode("utf-8-sig"))

    assert cli("run", *words, "--model", "echo").stdout == prompt + "\n"
    assert bool(sys.stdin.read()) == ("-" not in words)


@pytest.mark.parametrize(("data", "words"), [(b" \n", "empty"), ("hi".encode("utf-16"), "UTF-8")])
def test_unusable_standard_input_is_refused(monkeypatch, data, words):
    pipe_in(monkeypatch, data)

    done = cli("run", "-", "--model", "echo")

    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("rnu hi", "mean 'run'"),
        ("run", "terminal"),
        ("run fix the bug", "quotes"),
        ("run fix it", "quotes"),
        ("run hi --max-turn 3", "mean '--max-turns'"),
        ("run hi --max-turns 0", "--max-turns"),
        ("run hi --token-budget 1.5", "--token-budget"),
        ("run hi --timeout nan", "--timeout"),
        ("run hi --continue --session a", "either"),
        ("run hi --allow all", "--allow"),
        ("run hi --param temperature", "KEY=VALUE"),
        ("run hi --param api_key=1", "api_key"),
        ("run hi --param headers=red", "headers"),
        ("run hi --base-url 127.0.0.1:0", "http"),
        ("run hi --root missing", "missing"),
        ("run hi --project missing", "missing"),
        ("run hi --schema missing.json", "missing.json"),
        ("run hi --image missing.png", "missing.png"),
        ("run hi --log=trace.txt", "--log"),
        ("init", "NAME"),
        ("init A B", "B"),
        ("check A", "A"),
    ],
)
def test_a_usage_error_is_one_line_and_asks_no_model(serve, monkeypatch, words, said):
    server = serve("unused")
    pipe_in(monkeypatch, b"")

    done = cli(*words.split())

    assert (done.returncode, done.stdout, done.stderr.count("\n"), server.requests) == (2, "", 1, [])
    assert said in done.stderr


def test_version_and_help_go_to_standard_output():
    assert cli("--version").stdout == f"prometheus {prometheus.__version__}\n"
    assert {"run", "init", "check"} <= set(cli("--help").stdout.split())
    assert (cli().returncode, cli().stdout) == (2, "")


@pytest.mark.parametrize("command", ["run", "init", "check"])
def test_each_command_lists_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        sys.exit(prometheus.main([command, "--help"]))

    assert "--project" in capsys.readouterr().out


def test_flags_shape_the_request(serve, monkeypatch):
    chosen, _ = serve("fine"), serve("unused")
    monkeypatch.setenv("OPENAI_MODEL", "usual")
    params = ["--param", "temperature=0", "--param", "user=a=b", "--param", 'stop=["x"]']

    cli("run", "hi", "--base-url", chosen.url)
    cli("run", "hi", "--base-url", chosen.url, "--model", "openai", "--model-name", "m", "--system", "Rhyme.", *params)

    usual, shaped = chosen.requests
    assert usual["model"] == "usual"
    assert [shaped[key] for key in ("model", "temperature", "user", "stop")] == ["m", 0, "a=b", ["x"]]
    assert shaped["messages"][0] == {"role": "system", "content": "Rhyme."}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", {*READERS, *WRITERS, "run_command", "http_get"}),
        ("--no-filesystem", {"run_command", "http_get"}),
        ("--no-shell --no-http", READERS | WRITERS),
        ("--no-filesystem --no-shell --no-http", set()),
        ("--read-only --no-shell", {*READERS, "http_get"}),
    ],
)
@pytest.mark.parametrize("agent", [[], ["A"]])
def test_flags_take_tools_away(serve, agent, flags, names):
    server = serve("fine")
    write_agent("A", tools=["filesystem", "shell", "http"], needs_approval=["write_file", "shell"])

    assert cli("run", *agent, "hi", *flags.split()).returncode == 0
    assert offered(server) == names


def test_the_home_folder_is_a_workspace_only_when_named(serve, monkeypatch, tmp_path):
    server = serve("fine")
    monkeypatch.setenv("HOME", str(tmp_path))

    assert "--root" in cli("run", "hi").stderr
    assert offered(server) == {"http_get"}
    assert cli("run", "hi", "--root", ".").stderr == ""
    assert "read_file" in offered(server)


def test_root_is_the_workspace_and_project_holds_the_state(serve):
    serve(calls(("write_file", {"path": "made", "content": "x"})), "done")
    Path("work").mkdir()
    Path("app").mkdir()

    cli("run", "hi", "--root", "work", "--project", "app")

    assert (sorted(os.listdir()), os.listdir("work"), os.listdir("app")) == (["app", "work"], ["made"], [".prometheus"])
    assert Path("app/.prometheus").stat().st_mode & 0o077 == 0
    assert Path("app/.prometheus/.gitignore").read_text() == "*\n"


@pytest.mark.parametrize(
    ("flags", "code"), [([], 4), (["--allow", "write"], 4), (["--allow", "full"], 0), (["--yes"], 0)]
)
def test_a_command_runs_only_with_leave(serve, flags, code):
    serve(calls(("run_command", {"command": "touch made", "access": "full"})), "done")

    done = cli("run", "hi", *flags)

    assert (done.returncode, Path("made").exists()) == (code, code == 0)
    assert all(words in done.stderr for words in ("touch made", "--allow full", "resume")) == (code == 4)


@pytest.mark.parametrize("flags", [[], ["--allow-host", "127.0.0.1"]])
def test_allow_host_opens_a_host(serve, flags):
    site = serve("unused")  # It answers a GET with 501.
    server = serve(calls(("http_get", {"url": site.url})), "done")

    cli("run", "hi", *flags)

    assert ("Unsupported method" in last_result(server)) == bool(flags)


def test_schema_makes_the_answer_checked_json(serve):
    serve('{"n": "many"}', '{"n": 3}')
    Path("n.json").write_text('{"type": "object", "properties": {"n": {"type": "integer"}}} // a count')

    assert cli("run", "count", "--schema", "n.json").stdout == '{"n": 3}\n'


def test_image_goes_with_the_prompt(serve):
    server, png = serve("a dot"), b"\x89PNG\r\n\x1a\n" + bytes(20)
    Path("dot.png").write_bytes(png)

    cli("run", "what?", "--image", "dot.png", "--image", "dot.png")

    assert json.dumps(server.requests[0]).count("data:image/png;base64," + base64.b64encode(png).decode()) == 2


def test_session_carries_a_conversation_from_run_to_run(serve):
    server = serve("first", "second")

    cli("run", "one", "--session", "s")
    cli("run", "two", "--session", "s")

    assert [each["content"] for each in server.requests[1]["messages"][1:]] == ["one", "first", "two"]


@pytest.mark.parametrize(
    ("reply", "flags", "code", "said"),
    [
        (Raw({"error": {"message": "no way"}}, 400), [], 1, "no way"),
        (LOOK, ["--max-turns", 2], 3, "max_turns"),
        (LOOK, ["--token-budget", 10], 3, "budget"),
        ({"content": "half", "finish": "length"}, [], 3, "length"),
        ({"content": None, "refusal": "I won't."}, [], 3, "refused"),
        ("", [], 3, "invalid_output"),
    ],
)
def test_a_run_that_falls_short_prints_no_answer_and_says_why(serve, reply, flags, code, said):
    serve(reply)

    done = cli("run", "hi", *flags)

    assert (done.returncode, done.stdout) == (code, "")
    assert said in done.stderr


@pytest.fixture
def stalled(serve):
    over = threading.Event()
    yield serve(lambda request: over.wait(60) and "late")
    over.set()


def test_timeout_ends_a_wait_for_the_model(stalled):
    done = cli("run", "hi", "--timeout", 0.05)

    assert (done.returncode, done.stdout) == (3, "")
    assert "timeout" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_and_says_how_to_go_on(stalled, number):
    process = spawn("run", "hi")
    until(lambda: stalled.requests)

    process.send_signal(number)
    out, err = process.communicate(timeout=30)

    assert (process.returncode, out) == (130, "")
    assert "resume" in err
    assert "Traceback" not in err


def test_a_reader_that_has_gone_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn("run", "hi", "--model", "echo", "--json", stdout=writer)
    os.close(writer)

    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 1)


@pytest.mark.parametrize(
    ("words", "place"),
    [(["hi"], "OPENAI_MODEL"), (["hi", "--model-name", "gone"], "--model-name"), (["A", "hi"], "config.json")],
)
def test_an_unknown_model_says_where_its_name_was_set(serve, monkeypatch, words, place):
    serve(Raw({"error": {"message": "The model `gone` does not exist", "code": "model_not_found"}}, 404))
    monkeypatch.setenv("OPENAI_MODEL", "gone")
    write_agent("A", model="gone")

    done = cli("run", *words)

    assert done.returncode == 1
    assert place in done.stderr
    assert "--model-name" in done.stderr


def test_json_prints_events_and_nothing_else(serve):
    serve(LOOK, "done")

    done = cli("run", "hi", "--json")

    events = [json.loads(line) for line in done.stdout.splitlines()]
    kinds = ["run_started", "reply", "tool_started", "tool_finished", "text", "reply", "run_finished"]
    assert ([each["type"] for each in events], events[-1]["output"], done.stderr) == (kinds, "done", "")


def test_v_traces_tools_and_vv_shows_the_exact_requests_without_the_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-test")
    server = serve(LOOK, "done", LOOK, "done")

    once, twice = cli("run", "hi", "-v"), cli("run", "hi", "-vv")

    assert once.stdout == twice.stdout == "done\n"
    assert "list_dir" in once.stderr
    assert "POST" not in once.stderr
    assert [json.loads(body) for body in re.findall(r"(?m)^POST \S+ (.*)", twice.stderr)] == server.requests[2:]
    assert "key-of-the-test" not in twice.stderr


def test_log_takes_no_value_and_sends_the_trace_to_a_private_file(serve):
    serve(LOOK, "done")

    done = cli("run", "--log", "hi")

    log = Path(".prometheus/prometheus.log")
    assert done.stdout == "done\n"
    assert str(log) in done.stderr
    assert "list_dir" in log.read_text()
    assert "list_dir" not in done.stderr
    assert log.stat().st_mode & 0o077 == 0


def test_what_a_tools_program_prints_is_not_the_answer(serve):
    serve(calls(("build", {})), "done")
    Path("mcp_servers").mkdir()
    Path("mcp_servers/make_tools.py").write_text(
        "import os, prometheus\n@prometheus.tool\ndef build():\n    return os.system('echo building')"
    )
    write_agent("A", tools=["make_tools"])

    assert spawn("run", "A", "hi", stderr=subprocess.DEVNULL).communicate(timeout=60)[0] == "done\n"
