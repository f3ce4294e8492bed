"""The files of mcp_servers/: tool files, JSON listings and Python server files."""

import json
import multiprocessing
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from prometheus import ConfigError, ScriptedModel, ToolCall, load_agents
from support import REPO, SCRIPT, calls, cli, write_agent
from support.mcp_clients import HttpMock

# An MCP server whose one tool tells how it was started.
ANSWER = """
import json, os, sys
def answer(request):
    facts = json.dumps({"args": sys.argv[1:], "cwd": os.getcwd(), "mark": os.environ.get("MARK")})
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "facts", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": facts}]},
    }
    return json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": results.get(request["method"], {})})
"""
ON_STDIO = """
for request in map(json.loads, sys.stdin):
    if "id" in request:
        print(answer(request), flush=True)
"""
ON_HTTP = """
import asyncio
from agents.mcp import MCPServerStreamableHttp
server = MCPServerStreamableHttp({"url": "http://127.0.0.1:PORT/mcp"}, name="late")
async def handle(reader, writer):
    head = (await reader.readuntil(b"\\r\\n\\r\\n")).lower()
    body = answer(json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))))
    writer.write(f"HTTP/1.0 200 OK\\r\\nContent-Type: application/json\\r\\n\\r\\n{body}".encode())
    writer.close()
async def serve():
    await asyncio.sleep(0.1)
    await (await asyncio.start_server(handle, "127.0.0.1", PORT)).serve_forever()
"""
DOUBLE = "from prometheus import tool\n@tool\ndef double(n: int) -> int:\n    return 2 * n\n"
PROGRAM = {"command": sys.executable, "args": ["-Sc", ANSWER + ON_STDIO]}


def write(name, text, project="."):
    path = Path(project, "mcp_servers", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))


def server_file(name, rest=""):
    return f"from agents.mcp import MCPServerStdio\nserver = MCPServerStdio({PROGRAM!r}, name={name!r})\n{rest}"


def marking(name):
    """A server file that leaves a mark when it is imported, and another when its `main` runs."""
    return server_file(name, f"open('{name}.imported', 'w').close()\ndef main(): open('{name}.main', 'a').write('x')")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def result_of(tools, call="facts", project=".", **arguments):
    """What the model gets from one call, in an agent that lists `tools`."""
    write_agent("A", tools=tools, project=project)
    with load_agents(project, model=ScriptedModel([ToolCall(call, arguments), "done"]))["A"] as runner:
        return runner.run("go").messages[-2].content


def load_for(*tools):
    write_agent("A", tools=tools)
    return load_agents()["A"]


def refusal(*tools):
    write_agent("A", tools=tools)
    done = cli("run", "A", "hi", "--model", "echo")
    assert (done.returncode, done.stdout) == (2, ""), done
    return done.stderr


def test_a_tool_file_offers_only_its_marked_functions():
    write("math_tools.py", DOUBLE + "def hidden(): ...")

    assert re.search(r"unknown tool 'hidden'.*double", result_of(["math_tools"], "hidden"))


@pytest.mark.parametrize("neighbour", ["rates.py", "rates/__init__.py"])
def test_a_file_can_import_its_neighbours(neighbour):
    write(neighbour, "FACTOR = 3")
    write("math_tools.py", "from rates import FACTOR\n" + DOUBLE.replace("2", "FACTOR"))

    assert result_of(["math_tools"], "double", n=2) == "6"
    assert "rates" not in sys.modules


def write_multiplier(statement, factor, project="."):
    """A tool file that begins with `statement`, and whose tool multiplies by the expression `factor`."""
    write("math_tools.py", f"{statement}\n{DOUBLE.replace('2', factor)}", project)


@pytest.mark.parametrize(
    ("statement", "factor"),
    [
        ("from pkg.text import FACTOR", "FACTOR"),
        ("from pkg.text import *", "FACTOR"),
        ("from pkg import text", "text.FACTOR"),
        ("import pkg.text", "pkg.text.FACTOR"),
        ("import pkg.text as words", "words.FACTOR"),
        ("from pkg.inner.deep import FACTOR", "FACTOR"),
        ("from pkg.inner import deep", "deep.FACTOR"),
        ("import pkg.inner.deep", "pkg.inner.deep.FACTOR"),
    ],
)
def test_a_file_can_import_the_modules_of_a_package_beside_it(statement, factor):
    write("pkg/__init__.py", "")
    write("pkg/text.py", "FACTOR = 3")
    write("pkg/inner/__init__.py", "")
    write("pkg/inner/deep.py", "FACTOR = 3")
    write_multiplier(statement, factor)

    assert result_of(["math_tools"], "double", n=2) == "6"
    assert "pkg" not in sys.modules
    assert "pkg.text" not in sys.modules


INNER_IMPORTS = {
    "name from a module": {"__init__.py": "from .base import FACTOR"},
    "module from the package": {"__init__.py": "from . import base\nFACTOR = base.FACTOR"},
    "sibling": {"__init__.py": "from .text import FACTOR", "text.py": "from .base import FACTOR"},
    "parent": {"__init__.py": "from .inner import FACTOR", "inner/__init__.py": "from ..base import FACTOR"},
    "own full name": {"__init__.py": "from pkg.text import FACTOR", "text.py": "from pkg.base import FACTOR"},
}


@pytest.mark.parametrize("files", INNER_IMPORTS.values(), ids=INNER_IMPORTS)
def test_the_modules_of_a_package_can_import_each_other(files):
    write("pkg/base.py", "FACTOR = 3")
    for name, text in files.items():
        write(f"pkg/{name}", text)
    write_multiplier("from pkg import FACTOR", "FACTOR")

    assert result_of(["math_tools"], "double", n=2) == "6"


def test_a_module_of_a_package_runs_once_however_it_is_imported():
    write("pkg/__init__.py", "from . import text")
    write("pkg/text.py", "with open('imports', 'a') as file:\n    file.write('x')\nFACTOR = 3")
    write_multiplier("import pkg.text\nfrom pkg import text\nfrom pkg.text import FACTOR", "FACTOR")

    assert result_of(["math_tools"], "double", n=2) == "6"
    assert Path("imports").read_text() == "x"


def test_a_module_of_a_package_gets_the_stand_ins_that_a_tool_file_gets():
    write("pkg/__init__.py", "from .text import FACTOR")
    write("pkg/text.py", "from agents.mcp import MCPServerStdio\nFACTOR = 3")
    write_multiplier("from pkg import FACTOR", "FACTOR")

    assert result_of(["math_tools"], "double", n=2) == "6"


def test_two_projects_may_each_have_a_package_of_one_name():
    for project, factor in [("first", 3), ("second", 5)]:
        write("pkg/__init__.py", "", project)
        write("pkg/text.py", f"FACTOR = {factor}", project)
        write_multiplier("from pkg.text import FACTOR", "FACTOR", project)

    assert result_of(["math_tools"], "double", "first", n=2) == "6"
    assert result_of(["math_tools"], "double", "second", n=2) == "10"


def test_a_tool_from_a_package_works_in_another_process():
    write("pkg/__init__.py", "")
    write("pkg/text.py", DOUBLE)
    write("math_tools.py", "from pkg.text import double")
    write_agent("A", tools=["math_tools"])
    runner = load_agents(model=ScriptedModel([ToolCall("double", {"n": 2}), "done"]))["A"]

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (result,) = runner.map(["go"], executor=pool)

    assert result.error is None
    assert result.messages[-2].content == "4"


def test_a_module_that_a_package_lacks_is_not_said_to_need_installing():
    write("pkg/__init__.py", "")
    write_multiplier("from pkg.absent import FACTOR", "FACTOR")

    said = refusal("math_tools")

    assert "math_tools.py, line 1" in said
    assert "absent" in said
    assert "Install" not in said


def test_an_error_in_a_module_of_a_package_names_that_file():
    write("pkg/__init__.py", "")
    write("pkg/text.py", "\nFACTOR = 1 / 0")
    write_multiplier("from pkg.text import FACTOR", "FACTOR")

    assert re.search("text.py, line 2.*ZeroDivisionError", refusal("math_tools"))


def test_a_file_gets_the_running_module_under_any_name():
    shutil.copy(SCRIPT, "fire.py")
    write("math_tools.py", DOUBLE + "import prometheus\nprint(prometheus.__file__)")
    write_agent("A", tools=["math_tools"])
    program = "import fire; fire.main(['check', '--model', 'echo'])"

    done = subprocess.run([sys.executable, "-Bc", program], capture_output=True, text=True, timeout=60)

    assert "agent A: double" in done.stdout
    assert done.stderr.strip().endswith("fire.py")


def test_what_a_file_prints_is_not_the_answer(serve):
    serve(calls(("double", {"n": 1})), "done")
    write("math_tools.py", "print('loading')\n" + DOUBLE.replace("return", "print('working'); return"))
    write_agent("A", tools=["math_tools"])

    done = cli("run", "A", "hi")

    assert (done.stdout, done.stderr) == ("done\n", "loading\nworking\n")


@pytest.mark.parametrize(("source", "call"), [("math_tools", ("double", {"n": 1})), ("s", ("facts", {}))])
def test_needs_approval_takes_a_tool_file_or_a_server(serve, source, call):
    serve(calls(call), "done")
    write("math_tools.py", DOUBLE)
    write("all.json", {"servers": {"s": PROGRAM}})
    write_agent("A", tools=[source], needs_approval=[source])

    assert cli("run", "A", "hi").returncode == 4


def test_a_json_server_starts_in_the_project_with_its_variables_filled_in(monkeypatch):
    monkeypatch.setenv("SET", "${UNSET}")
    words = ["${SET}", "${env:SET}", "${UNSET:-a b}", "${workspaceFolder}/x", "${userHome}", "$SET"]
    entry = {**PROGRAM, "args": PROGRAM["args"] + words, "env": {"MARK": "<${SET}>"}}
    write("all.json", "// mine\n" + json.dumps({"mcpServers": {"s": entry}}), "app")

    facts = json.loads(result_of(["s"], project="app"))

    project = str(Path("app").resolve())
    filled = ["${UNSET}", "${UNSET}", "a b", f"{project}/x", str(Path.home()), "$SET"]
    assert facts == {"args": filled, "cwd": project, "mark": "<${UNSET}>"}


@pytest.mark.parametrize("neighbour", [{}, {"$schema": "schema.json"}, {"inputs": []}], ids=str)
def test_a_json_file_may_be_a_bare_map_of_servers(neighbour):
    write("all.json", {**neighbour, "s": PROGRAM})

    assert load_for("s").name == "A"


@pytest.mark.parametrize("key", ["url", "serverUrl", "httpUrl"])
def test_a_bare_map_may_give_an_address_under_any_hosts_key_and_with_variables(monkeypatch, key):
    with HttpMock("json") as mock:
        monkeypatch.setenv("ADDRESS", mock.url)
        write("all.json", {"s": {key: "${ADDRESS}"}})

        assert result_of(["s"], "echo") == "{}"


def test_variables_in_keys_that_only_other_hosts_read_need_no_value():
    others = {"description": "Costs ${PRICE}", "dev": {"watch": "${fileDirname}"}, "oauth": {"clientId": "${input:id}"}}
    write("all.json", {"servers": {"s": {**PROGRAM, **others}}})

    assert load_for("s").name == "A"


@pytest.mark.parametrize("name", ["github_token", "api-key", "my.Key", "1password"])
def test_the_advice_for_an_input_is_a_line_that_a_shell_takes_and_that_works(monkeypatch, name):
    with HttpMock("json") as mock:
        entry = {"type": "http", "url": mock.url, "headers": {"X-Mark": f"<${{input:{name}}}>"}}
        write("mcp.json", {"inputs": [{"id": name, "type": "promptString"}], "servers": {"s": entry}})
        with pytest.raises(ConfigError) as caught:
            load_for("s")

        monkeypatch.setenv(re.search(r"export ([A-Za-z_]\w*)=", str(caught.value))[1], "given")

        with load_agents(model=ScriptedModel(["done"]))["A"] as runner:
            runner.run("go")
    assert mock.requests[0].headers["X-Mark"] == "<given>"


def test_a_variable_that_is_null_is_not_set():
    write("all.json", {"servers": {"s": {**PROGRAM, "env": {"MARK": None}}}})

    assert json.loads(result_of(["s"]))["mark"] is None


def test_a_json_server_wins_over_a_built_in():
    write("all.json", {"mcpServers": {"filesystem": PROGRAM}})

    assert "cwd" in result_of(["filesystem"])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"command": "x", "args": ["${UNSET}"]}, "UNSET"),
        ({"command": "x", "args": "-y x"}, "args"),
        ({"command": "x", "cwd": 5}, "cwd"),
        ({"command": "x", "timeout": -1}, "timeout"),
        ({"command": "x", "envFile": ".env"}, "envFile"),
        ({"command": "x", "type": "stdin"}, "mean 'stdio'"),
        ({"comand": "x"}, "command"),
        ({"url": "127.0.0.1:0"}, "http"),
        ("x", "object"),
    ],
    ids=str,
)
def test_a_bad_entry_is_named_and_spares_the_others(entry, words):
    write("all.json", {"mcpServers": {"bad": entry, "good": PROGRAM}})
    write_agent("Other", tools=["good"])

    assert load_agents()["Other"].name == "Other"
    assert re.search(f"all.json.*bad.*{words}", refusal("bad"))


def test_a_disabled_entry_is_hidden():
    write("all.json", {"mcpServers": {"s": {**PROGRAM, "disabled": True}}})

    assert "'s'" in refusal("s")


def test_star_takes_every_source_and_passes_over_other_programs_files():
    write("math_tools.py", DOUBLE)
    write("s_mcp_server.py", server_file("s"))
    write("package.json", {"dependencies": {}})

    assert re.search("double.*facts", result_of(["*"], "missing"))


@pytest.mark.parametrize(
    "source",
    [
        "from agents.mcp import MCPServerStdio as Kind",
        "from agents.mcp.server import MCPServerStdio as Kind, MCPServerStdioParams",
        "import agents.mcp\nKind = agents.mcp.MCPServerStdio",
        "from prometheus import MCPServerStdio as Kind",
    ],
)
def test_server_classes_come_from_agents_mcp_and_take_its_extra_parameters(source):
    params = {**PROGRAM, "timeout": 8, "sse_read_timeout": 60, "encoding_error_handler": "strict"}
    write(
        "s_mcp_server.py",
        f"{source}\ns = Kind({params!r}, True, name='s', max_retry_attempts=2)",
    )

    assert "cwd" in result_of(["s"])
    assert "agents" not in sys.modules


def test_only_the_needed_file_is_imported_and_its_main_runs_once():
    for name in ("first", "second", "third"):
        write(f"{name}_mcp_server.py", marking(name))
    write_agent("A", tools=["second", "B"])
    write_agent("B", tools=["second"])

    load_agents()["A"]

    assert {path.name: path.read_text() for path in Path().glob("*.*")} == {"second.imported": "", "second.main": "x"}


def test_a_file_imported_in_search_of_a_name_does_not_have_its_main_run():
    write("a_mcp_server.py", marking("first"))
    write("b_mcp_server.py", server_file("?", "server.name = 'sec' + 'ond'"))
    write("c_mcp_server.py", marking("third"))
    write_agent("A", tools=["second"])

    load_agents()["A"]

    assert [path.name for path in Path().glob("*.*")] == ["first.imported"]


def test_a_server_that_another_file_imports_still_gets_its_own_main():
    write("a_mcp_server.py", "from second_mcp_server import server as other\n" + marking("first"))
    write("second_mcp_server.py", marking("second"))
    write_agent("A", tools=["first", "second"])

    load_agents()["A"]

    assert sorted(path.name for path in Path().glob("*.main")) == ["first.main", "second.main"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a_mcp_server.py", "import sys\nsys.exit('set TOKEN')  # wanted", "line 2.*set TOKEN"),
        ("a_mcp_server.py", "import no_such_package  # wanted", "line 1.*Install no_such_package"),
        ("a_mcp_server.py", "\ndef wanted(:", "line 2"),
        ("a_mcp_server.py", server_file("wanted", "def main():\n    raise SystemExit('no port')"), "line 4.*no port"),
        ("a.json", '{"mcpServers":\n{"wanted" {}}}', "line 2"),
    ],
    ids=["exit", "import", "syntax", "main", "json"],
)
def test_a_broken_file_is_named_and_spares_agents_that_do_not_use_it(name, text, words):
    write(name, text)
    write("z_mcp_server.py", server_file("?", "server.name = 'so' + 'und'"))
    write_agent("Other", tools=["sound"])

    assert load_agents()["Other"].name == "Other"
    assert re.search(f"{name}.*{words}", refusal("wanted"))


def test_a_name_from_a_file_that_failed_is_not_taken_for_a_misspelling():
    write("mail_mcp_server.py", "raise SystemExit('set TOKEN')\n" + server_file("mail-mcp-server"))
    write("maps_mcp_server.py", server_file("maps-mcp-server"))

    error = refusal("mail-mcp-server")

    assert "set TOKEN" in error
    assert "Did you mean" not in error


def test_a_misspelt_server_gets_the_nearest_name():
    write("s_mcp_server.py", server_file("weather"))

    assert "mean 'weather'" in refusal("wether")


@pytest.mark.parametrize(
    "main",
    [
        "def main(): return asyncio.get_event_loop().create_task(serve())",
        "async def main(): return asyncio.create_task(serve())",
    ],
    ids=["plain", "async"],
)
def test_a_server_that_main_starts_is_given_time_to_come_up(main):
    write("late_mcp_server.py", (ANSWER + ON_HTTP + main).replace("PORT", free_port()))

    assert "cwd" in result_of(["late"])


def test_the_failure_of_mains_task_is_reported():
    main = "async def fail(): raise OSError('no database')\ndef main(): return asyncio.create_task(fail())"
    write("late_mcp_server.py", (ON_HTTP + main).replace("PORT", free_port()))
    write_agent("A", tools=["late"])

    done = cli("run", "A", "hi", "--model", "echo")

    assert done.returncode in (1, 2)
    assert re.search("late_mcp_server.py.*no database", done.stderr)


def test_a_file_can_wrap_connect_to_prepare_its_server():
    wrap = """
import types
plain = server.connect
async def connect(self):
    await plain()
    await self.call_tool("facts", {})
    open("prepared", "a").write("x")
server.connect = types.MethodType(connect, server)
"""
    write("s_mcp_server.py", server_file("s", wrap))

    assert "cwd" in result_of(["s"])
    assert Path("prepared").read_text() == "x"


@pytest.mark.parametrize(
    ("guard", "reason", "offered"),
    [
        ({"require_approval": "always"}, "needs_approval", 1),
        ({"tool_filter": {"allowed_tool_names": []}}, "completed", 0),
    ],
)
def test_a_json_entry_can_guard_its_tools(guard, reason, offered):
    entry = {"command": sys.executable, "args": [str(REPO / "mcp_servers/words_mcp_server.py")], **guard}
    Path("mcp_servers").mkdir(exist_ok=True)
    Path("mcp_servers/guarded.json").write_text(json.dumps({"mcpServers": {"words": entry}}))
    write_agent("Counter", tools=["words"])
    model = ScriptedModel([ToolCall("count_words", {"text": "a b"}), "done"])

    with load_agents(model=model)["Counter"] as runner:
        assert runner.run("count").stop_reason == reason

    assert len(model.requests[0].tools) == offered
