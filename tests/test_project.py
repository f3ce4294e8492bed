"""The project keeps its shape: one ordered file that needs nothing, and a manual whose examples work."""

import ast
import bisect
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

import prometheus
from support import REPO, SCRIPT, calls

SOURCE = SCRIPT.read_text(encoding="utf-8")
README = (REPO / "README.md").read_text(encoding="utf-8")
PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md")), *sorted(REPO.glob("[a-z]*/**/README.md"))]
PYPROJECT = (REPO / "pyproject.toml").read_text(encoding="utf-8")
BANNER = re.compile(r"# == (\d+)\. (.+?) =+")
SQL = re.compile(
    r"\b(SELECT|INSERT INTO|REPLACE INTO|DELETE FROM|UPDATE \w+ SET"
    r"|CREATE (TABLE|INDEX)|PRAGMA|VACUUM|COMMIT|ROLLBACK)\b"
)
PUBLIC_DESPITE_UNDERSCORE = {"_asdict", "_fields", "_replace", "_exit"}
POSIX_ONLY = "fcntl grp pty pwd readline resource syslog termios tty".split()
COSTLY = "argparse asyncio ctypes email http.client http.server socket sqlite3 ssl subprocess urllib.request".split()


@pytest.fixture(scope="module")
def tree():
    return ast.parse(SOURCE)


def python(*args):
    """What an interpreter prints that sees only the standard library and the current folder."""
    done = subprocess.run([sys.executable, "-E", "-S", *args], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def walk_code(node):
    """Like `ast.walk`, without annotations."""
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in ("annotation", "returns"):
                yield from walk_code(child)


def bound_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return set()


def used_too_early(source, tree):
    """The names that a section takes from a later one."""
    starts = [number for number, line in enumerate(source.splitlines(), 1) if BANNER.fullmatch(line)]
    home = {name: bisect.bisect(starts, each.lineno) for each in reversed(tree.body) for name in bound_by(each)}
    early = []
    for statement in tree.body:
        nodes = list(walk_code(statement))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        local -= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        section = bisect.bisect(starts, statement.lineno)
        early += [(node.lineno, node.id) for node in names if node.id not in local and home.get(node.id, 0) > section]
    return early


def imported_by(node):
    if isinstance(node, ast.Import):
        return {alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        return {"." if node.level else node.module.partition(".")[0]}
    return set()


def unguarded_imports(node):
    """Modules imported outside any branch on the platform, and any block that expects an ImportError."""
    guards = []
    if isinstance(node, ast.If):
        guards = [node.test]
    elif isinstance(node, ast.With):
        guards = node.items
    elif isinstance(node, ast.Try):
        guards = [handler.type for handler in node.handlers if handler.type]
    if any(re.search(r"sys\.platform|os\.name|ImportError", ast.unparse(guard)) for guard in guards):
        return set()
    return imported_by(node).union(*map(unguarded_imports, ast.iter_child_nodes(node)))


def section_of(line_number):
    """The title of the section that a line is in."""
    banners = [BANNER.fullmatch(line) for line in SOURCE.splitlines()[:line_number]]
    titles = [banner[2] for banner in banners if banner]
    return titles[-1] if titles else ""


def places(nodes):
    return [f"line {node.lineno}: {ast.unparse(node)}" for node in nodes]


def writes_to_globals(node):
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return ast.unparse(node.value) == "globals()"
    if isinstance(node, ast.Attribute) and node.attr in ("update", "setdefault", "pop", "__setitem__"):
        return ast.unparse(node.value) == "globals()"
    return False


def dotted_name(node):
    """`a.b` for that attribute, however it is spelled: with a dot, `getattr`, `setattr` or `vars`."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            pass
        case ast.Call(func=ast.Name(id="getattr" | "setattr"), args=[owner, ast.Constant(value=name), *_]):
            pass
        case ast.Subscript(value=ast.Call(func=ast.Name(id="vars"), args=[owner]), slice=ast.Constant(value=name)):
            pass
        case _:
            return ""
    return f"{ast.unparse(owner)}.{name}"


def patches_send(node):
    name = dotted_name(node)
    if not name.endswith(".send") or name == "self.send":
        return False
    if isinstance(node, ast.Call):
        return node.func.id == "setattr"
    return isinstance(node.ctx, ast.Store)


def is_on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def members_of(definition):
    """The names that a class defines in its body, or assigns on `self`."""
    names = {name for statement in definition.body for name in bound_by(statement)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            names.add(node.attr)
    return names


def foreign_private_uses(node, own=frozenset()):
    """Each `other._name`, unless it is in the body of a class that has `_name` itself."""
    if isinstance(node, ast.ClassDef):
        own = members_of(node)
    if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
        is_allowed = is_on_self(node) or node.attr in own or node.attr in PUBLIC_DESPITE_UNDERSCORE
        if not is_allowed:
            yield node
    for child in ast.iter_child_nodes(node):
        yield from foreign_private_uses(child, own)


def test_each_section_uses_only_those_above_it(tree):
    assert used_too_early(SOURCE, tree) == []


def test_the_order_check_notices_a_later_name_except_in_annotations():
    source = "# == 1. A ==\ndef early(x: Late) -> Late:\n    return Late()\n# == 2. B ==\nclass Late: early\n"

    assert used_too_early(source, ast.parse(source)) == [(3, "Late")]


def test_the_contents_match_the_banners(tree):
    banners = [BANNER.fullmatch(line).groups() for line in SOURCE.splitlines() if line.startswith("# == ")]

    assert re.findall(r"^ *(\d+)\. (.+)$", ast.get_docstring(tree), re.MULTILINE) == banners
    assert banners and [int(number) for number, _ in banners] == list(range(1, len(banners) + 1))


def test_only_the_standard_library_is_imported(tree):
    modules = {module for node in ast.walk(tree) for module in imported_by(node)}

    assert "json" in modules
    assert modules - sys.stdlib_module_names == set()
    assert "\ndependencies = []\n" in PYPROJECT


def test_python_3_9_can_parse_the_file_and_so_reach_the_line_that_names_the_version():
    ast.parse(SOURCE, feature_version=(3, 9))


def test_all_lists_exactly_the_public_names(tree):
    public = {name for statement in tree.body for name in bound_by(statement) if not name.startswith("_")}

    assert sorted(prometheus.__all__) == sorted(public)


def test_posix_only_imports_are_guarded(tree):
    assert unguarded_imports(tree).intersection(POSIX_ONLY) == set()


def test_nothing_is_written_to_globals(tree):
    assert places(filter(writes_to_globals, ast.walk(tree))) == []


@pytest.mark.parametrize("name", ["os.environ._data", "object.__new__"])
def test_no_shortcut_depends_on_the_insides_of_the_standard_library(tree, name):
    assert places(node for node in ast.walk(tree) if dotted_name(node) == name) == []


def test_no_connection_has_its_send_patched(tree):
    assert places(filter(patches_send, ast.walk(tree))) == []


def test_sql_is_only_in_the_journals_section(tree):
    texts = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    sections = {section_of(node.lineno) for node in texts if SQL.search(node.value)}

    assert len(sections) == 1, sections
    assert "journal" in sections.pop().lower()


def test_no_private_attribute_is_used_from_outside_its_class(tree):
    assert places(foreign_private_uses(tree)) == []


PRYING = """
class Box:
    def __init__(self, other, lid):
        self._items = other._items
        self.hinge = lid._hinge

def peek(box, point):
    return box._items, box.__dict__, point._replace(x=1)
"""


def test_the_privacy_check_lets_a_class_use_only_its_own_private_names():
    assert places(foreign_private_uses(ast.parse(PRYING))) == ["line 5: lid._hinge", "line 8: box._items"]


def test_every_class_has_a_docstring(tree):
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]

    assert [node.name for node in classes if not ast.get_docstring(node)] == []


@pytest.fixture
def vendored(tmp_path):
    """A copy of the file that imports as `app.vendor.agent`."""
    folder = tmp_path / "app" / "vendor"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    shutil.copy(SCRIPT, folder / "agent.py")


WITHOUT_POSIX = f"""
import os, signal, sys
sys.modules.update(dict.fromkeys({POSIX_ONLY}))
for name in "chown fchown fork getuid geteuid killpg register_at_fork setsid uname O_NOFOLLOW O_NONBLOCK".split():
    delattr(os, name)
del signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE
os.environ["PROMETHEUS_SANDBOX"] = "off"

from app.vendor.agent import *

steps = [
    ToolCall("write_file", dict(path="note", content="cold")),
    ToolCall("edit_file", dict(path="note", old="cold", new="warm")),
    ToolCall("read_file", dict(path="note")),
]
print(AgentRunner(ScriptedModel([*steps, "done"]), builtin_tools(".")).run("go").messages[-2].content)
"""


def test_a_run_edits_files_without_what_windows_lacks(vendored):
    assert "warm" in python("-c", WITHOUT_POSIX)


IMPORTING = """
import json, os, sys, threading
effects = []

def watch(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.putenv", "os.system") or event.startswith(("socket.", "subprocess.")):
        effects.append(repr((event, args)))

sys.addaudithook(watch)
import app.vendor.agent
print(json.dumps([effects, threading.active_count(), list(sys.modules)]))
"""


def test_importing_starts_nothing_writes_nothing_and_skips_costly_modules(vendored):
    effects, threads, modules = json.loads(python("-B", "-c", IMPORTING))

    assert (effects, threads) == ([], 1)
    assert set(modules).intersection(COSTLY) == set()


APPLICATION = """
import pickle, sys
from dataclasses import dataclass
from app.vendor import agent

@dataclass
class Heat:
    degrees: int

@agent.tool
def double(n: int) -> int:
    "Double a number."
    return 2 * n

runner = pickle.loads(pickle.dumps(agent.AgentRunner(agent.EchoModel(), [double])))
print(runner.run("pickled").output)

model = agent.ScriptedModel([agent.ToolCall("double", {"n": "21"}), '{"degrees": 42}'])
result = agent.AgentRunner(model, [double], output_type=Heat).run("go")
print(result.output, model.requests[1].messages[-1].content, "prometheus" in sys.modules)
"""


def test_it_can_be_vendored_under_another_name_inside_a_package(vendored):
    assert python("-c", APPLICATION).splitlines() == ["pickled", "Heat(degrees=42) 42 False"]


def test_a_vendored_copy_serves_tool_files_that_import_prometheus(vendored, tmp_path):
    for folder in ("agents_config", "mcp_servers"):
        shutil.copytree(REPO / folder, tmp_path / folder)
    (tmp_path / "agents_config" / "EchoAgent" / "config.json").write_text(
        json.dumps({"name": "EchoAgent", "prompt_file": "prompt.md", "tools": ["calendar_tools"]})
    )

    assert python("-m", "app.vendor.agent", "run", "EchoAgent", "hi", "--model", "echo") == "hi\n"


def test_the_file_copied_alone_under_any_name_does_a_task_with_tools(serve, tmp_path):
    shutil.copy(SCRIPT, tmp_path / "my runner-2.py")
    (tmp_path / "note").write_text("the fire is lit")
    serve(calls(("read_file", {"path": "note"})), lambda request: request["messages"][-1]["content"])

    assert "the fire is lit" in python("my runner-2.py", "run", "--model-name", "any", "read the note")


def test_the_top_level_holds_only_the_product_its_examples_and_its_tests():
    ignored = {line.rstrip("/") for line in (REPO / ".gitignore").read_text().splitlines()}
    found = {name for name in os.listdir(REPO) if not name.startswith(".")} - ignored
    files = {"prometheus.py", "py.typed", "README.md", "LICENSE", "pyproject.toml"}

    assert found == files | {"agents_config", "mcp_servers", "docs", "tests"}


def test_the_package_has_the_version_of_the_file():
    assert re.findall(r'^version = "(.+)"$', PYPROJECT, re.MULTILINE) == [prometheus.__version__]


def blocks(text, *languages):
    """The code blocks in these languages, each as its language and its code."""
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def section(title):
    """The README's text under a heading, up to the next one."""
    return re.split(r"\n#+ ", README.split(f"# {title}\n")[1])[0]


def examples(language):
    """The manual's examples, but for the walkthroughs and the recipes, which have tests of their own."""
    found = []
    for page in PAGES:
        text = re.sub(r"(?s)\n## Walkthroughs\n.*?(?=\n## )", "", page.read_text(encoding="utf-8"))
        name = page.relative_to(REPO).as_posix()
        if name != "docs/recipes.md" and not name.startswith("tests/"):
            for number, (_, code) in enumerate(blocks(text, language), 1):
                found.append(pytest.param(code, id=f"{name}-{number}"))
    assert found, f"the manual has no {language} example"
    return found


def on_a_terminal(command):
    """What a shell command shows in a terminal without colours."""
    screen, device = os.openpty()
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    env = {**os.environ, "PATH": path, "TERM": "dumb", "PYTHONUTF8": "1"}
    shown = b""
    with subprocess.Popen(["sh", "-c", command], stdin=device, stdout=device, stderr=device, env=env):
        os.close(device)
        with suppress(OSError):  # That is how Linux says that the terminal was closed.
            while data := os.read(screen, 65536):
                shown += data
    os.close(screen)
    return shown.decode().replace("\r\n", "\n")


def without_what_varies(text):
    """`text` as it stays on the screen, without times, ids, folders and what depends on Python's version."""
    text = re.sub(r"(?m)^.*\r| +$", "", text)
    text = re.sub(r"[\d.]+( s\b|/s\b)|\b[\da-f]{8,}\b", "...", text)
    text = re.sub(r"(?m)^ +(File \".*|[~^]+)\n", "", text)
    return re.sub(r"/\S*/walkthrough/", "", text)


def check_console(example):
    before, *steps = re.split(r"^\$ ", example, flags=re.MULTILINE)
    assert steps and not before
    for step in steps:
        command, shown = re.split(r"(?<!\\)\n", step, maxsplit=1)
        assert without_what_varies(on_a_terminal(command)) == without_what_varies(shown)


@pytest.mark.parametrize("example", examples("python"))
def test_the_manual_s_python_examples_run(example):
    exec(example, {"__name__": __name__})


@pytest.mark.parametrize("example", examples("console"))
def test_the_manual_s_commands_print_what_it_shows(example):
    shutil.copy(SCRIPT, ".")
    for folder in ("agents_config", "mcp_servers"):
        shutil.copytree(REPO / folder, folder)

    check_console(example)


@pytest.fixture
def walkthrough(monkeypatch):
    """The walkthroughs' folder, with the stand-in model running."""
    os.mkdir("walkthrough")
    monkeypatch.chdir("walkthrough")
    shutil.copy(SCRIPT, ".")
    argv = [sys.executable, "-S", REPO / "docs" / "demo_model.py", "0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.stdout.readline().strip().partition("=")[2])
        yield
        model.kill()


@pytest.mark.parametrize("title", re.findall(r"\n### (.+)", README.partition("\n## Everyday use\n")[0]))
def test_a_walkthrough_shows_what_the_readme_says(walkthrough, title):
    steps = blocks(section(title), "sh", "console")

    assert {language for language, _ in steps} == {"sh", "console"}
    for language, code in steps:
        if language == "sh":
            assert on_a_terminal(code) == ""
        else:
            check_console(code)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_the_manual_links_to_files_and_headings_that_exist():
    broken = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, path, anchor))

    assert broken == []


def plain_signature(function):
    """A function's parameters with their defaults, without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def test_the_manual_s_signatures_are_those_of_the_code():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    code = "".join(code for _, code in blocks(text, "signature"))
    shown = dict(re.findall(r"(?m)^([\w.]+)(\(.*\))$", re.sub(r"\n +", " ", code)))

    assert "AgentRunner" in shown
    assert shown == {name: plain_signature(eval(name, vars(prometheus))) for name in shown}


def test_the_manual_has_a_row_for_each_event_with_its_fields(tree):
    (declared,) = (each.value for each in tree.body if bound_by(each) == {"_EVENT_TYPES"})
    page = (REPO / "docs" / "library.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \|(.*)", page.partition("\n## Events\n")[2]))

    for kind, fields in ast.literal_eval(declared).items():
        assert fields <= set(re.findall(r"`(\w+)`", rows[kind])), kind


def is_flag(node):
    return isinstance(node, ast.Constant) and re.fullmatch(r"--[a-z-]+", str(node.value))


def test_the_manual_names_every_flag(tree):
    flags = {key.value for node in ast.walk(tree) if isinstance(node, ast.Dict) for key in node.keys if is_flag(key)}
    page = (REPO / "docs" / "cli.md").read_text(encoding="utf-8")

    assert "--until" in flags
    assert flags - set(re.findall(r"--[a-z-]+", page)) == set()


def test_ci_runs_the_readme_s_test_command_as_it_stands():
    (command,) = (line for line in README.splitlines() if "install" in line and line.endswith("pytest"))

    assert command in (REPO / ".ci" / "run").read_text().splitlines()
