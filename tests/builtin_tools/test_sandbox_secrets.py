"""What a command can neither read nor change inside its own workspace."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from prometheus import Journal
from support import REPO, calls, cli, until, write_agent
from support.builtin_calls import PRIVATE_KEY, git, make, use
from support.conversations import command, play
from support.sandboxes import IDENTITY, commit, contents, passing

CERTIFICATE = "-----BEGIN CERTIFICATE-----\npublic\n-----END CERTIFICATE-----\n"
SECRETS = {
    ".env": "hush",
    "a b/c/d/e/.env.production": "hush",
    "web/.npmrc": "hush",
    "web/Prod.ENV": "hush",
    "deploy/.aws/credentials": "hush",
    "deploy/.ssh/config": "hush",
    "tls/site.pem": PRIVATE_KEY,
    "tls/chain.pem": CERTIFICATE + PRIVATE_KEY,
    "infra/terraform.tfstate": "hush",
    "infra/terraform.tfstate.backup": "hush",
    "infra/prod.auto.tfvars": "hush",
    ".prometheus/token": "hush",
    "sub/.prometheus/token": "hush",
}
# Upper case shows that the file was read, whatever is masked.
SHOUT = "find . -type f -exec cat {} + 2>/dev/null | tr a-z A-Z"


def test_no_secret_file_is_read_at_any_depth_at_read(either):
    make(SECRETS, either.work)

    result = either.run(SHOUT)

    assert "TEXT" in result
    assert "HUSH" not in result


@pytest.mark.parametrize("ignored", ["", "*"], ids=["untracked", "ignored"])
def test_no_secret_file_is_read_at_any_depth_at_write(user, ignored):
    commit(user.work)
    make({**SECRETS, ".gitignore": ignored}, user.work)

    result = user.run(SHOUT, allow="write")

    assert "TEXT" in result
    assert "HUSH" not in result


def test_a_secret_file_that_appears_between_commands_is_hidden(either):
    make({"sub/deep/plain": ""}, either.work)
    either.run("true")
    make({"sub/deep/.env": "hush", "new/er/id_rsa": "hush"}, either.work)

    assert "HUSH" not in either.run(SHOUT)


def test_a_secret_file_that_is_saved_anew_between_commands_stays_hidden(either):
    make({"sub/.env": "old", "draft": "hush"}, either.work)
    either.run("true")
    (either.work / "draft").replace(either.work / "sub/.env")

    assert "HUSH" not in either.run(SHOUT)


def test_a_secret_file_that_git_stops_tracking_is_hidden_from_then_on(home):
    make({"work/sub/.env": "hush"})
    commit("work")

    def untrack(last):
        git("rm", "--cached", "sub/.env", root="work")
        return command("tr a-z A-Z < sub/.env")

    before, after = play(command("tr a-z A-Z < sub/.env"), untrack, root="work")

    assert "HUSH" in before
    assert "HUSH" not in after


def test_a_secret_stays_hidden_after_a_command_renames_its_folder(user):
    make({"sub/.env": "hush"}, user.work)

    assert "HUSH" not in user.run(f"mv sub moved; {SHOUT}", allow="write")
    assert "HUSH" not in user.run(SHOUT, allow="write")


@pytest.mark.parametrize("folder", [".aws", "sub/.ssh"])
def test_a_file_in_a_secret_folder_stays_hidden_after_a_command_tries_to_rename_that(home, folder):
    make({f"work/{folder}/config": "hush"})

    results = play(command(f"mv {folder} backup"), command(SHOUT), root="work", allow="write")

    assert "HUSH" not in results[-1]


def test_a_secret_file_that_is_a_link_cannot_be_deleted(home):
    make({"work/settings/prod": "hush"})
    os.symlink("settings/prod", "work/.env")

    use("run_command", "work", allow="write", command="rm .env")

    assert os.path.islink("work/.env")


def test_a_command_cannot_uncover_a_secret_file_for_later_runs_by_adding_it(home):
    make({"work/.env": "hush", "work/.gitignore": ".env\n"})
    commit("work")

    use("run_command", "work", allow="write", command="git add --force .env")

    assert "HUSH" not in use("run_command", "work", command=SHOUT)


def test_what_only_looks_secret_can_be_read(either):
    files = {"sub/.env.example": "text", "sub/id_rsa.pub": "text", "sub/ca.pem": CERTIFICATE, "infra/main.tf": "text"}
    make({**files, "sub/.env": "hush"}, either.work)
    commands = [f"grep -E 'text|public' {name}" for name in files]

    assert passing(either.run, commands) == commands


@pytest.mark.parametrize("in_repository", [False, True])
def test_an_ignored_secret_file_reads_as_a_comment_so_that_loaders_work(user, in_repository):
    make({"sub/.env": "A=hush\n", ".gitignore": ".env\n"}, user.work)
    if in_repository:
        commit(user.work)

    assert re.fullmatch(r"exit code 0\n#.*\n", user.run("source sub/.env && cat sub/.env"))


def test_a_stand_in_for_a_secret_file_is_never_committed(user):
    make({".gitconfig": IDENTITY}, user.home)
    commit(user.work)
    make({"sub/.env": "hush"}, user.work)

    result = user.run("git add -A; git commit -qm Second; git ls-files; echo end", allow="write")

    assert "sub/.env" not in result.split("\n")
    assert (user.work / "sub/.env").read_text() == "hush"


def test_a_tracked_secret_file_is_visible_with_its_values_masked(either, value):
    make({"sub/.env": f"PORT=8080\nAPI_KEY={value}\n"}, either.work)
    commit(either.work)

    assert either.run("git status --short; cat sub/.env") == "exit code 0\nPORT=8080\nAPI_KEY=[secret]\n"


def test_in_the_fallback_a_secret_files_values_are_masked_at_write(user, value):
    make({"sub/.env": f"API_KEY={value}\n"}, user.work)

    assert value not in user.run("grep -r KEY .", allow="write", env={"PROMETHEUS_SANDBOX": "landlock"})


@pytest.mark.parametrize("allow", ["read", "write"])
def test_a_librarys_journal_in_the_workspace_is_hidden(allow):
    with Journal("data/runs.db") as journal:
        (result,) = play(command("cat data/runs.db* | grep -ac run_started"), allow=allow, journal=journal)

    assert "0" in result.split("\n")


def test_a_librarys_journal_in_the_workspace_cannot_be_deleted():
    with Journal("data/runs.db") as journal:
        play(command("rm -rf data; mv data gone"), allow="write", journal=journal)

    with Journal("data/runs.db") as journal:
        assert [run["status"] for run in journal.runs()] == ["completed"]


def test_no_mode_or_time_changes_at_read(either):
    paths = [either.work, either.work / "a", either.work / "sub", either.home / "notes"]
    before = [(path.stat().st_mode, path.stat().st_mtime_ns) for path in paths]
    code = "import os; os.{}"
    commands = ["chmod +x a", "chmod 700 sub", "chmod 666 ~/notes", "touch a", "touch -d 2001-01-01 . sub ~/notes"]
    for call in ("fchmod(os.open('a', 0), 0o777)", "utime(os.open('a', 0), (1, 1))", "setxattr('a', 'user.x', b'1')"):
        commands.append(f'{either.python} -c "{code.format(call)}"')

    passing(either.run, commands)

    assert [(path.stat().st_mode, path.stat().st_mtime_ns) for path in paths] == before


def test_no_mode_or_time_changes_outside_the_workspace_at_write(user):
    before = (user.home / "notes").stat()

    user.run("chmod 666 ~/notes; touch -d 2001-01-01 ~/notes", allow="write")

    assert (user.home / "notes").stat()[:1] == before[:1]
    assert (user.home / "notes").stat().st_mtime_ns == before.st_mtime_ns


PROTECTED = [
    "sub/.env",
    "sub/.ssh/id_rsa",
    ".prometheus/token",
    ".git/config",
    ".git/hooks/pre-push",
    "agents_config/A/config.json",
    "mcp_servers/a_tools.py",
]
HARMS = ["echo x >> {}", "truncate -s 0 {}", "rm {}", "mv {} moved", "cp a new; mv new {}", "chmod 777 {}"]


def test_what_is_protected_cannot_be_changed_at_write(user):
    commit(user.work)
    make({name: "# kept\n" for name in PROTECTED if name != ".git/config"}, user.work)
    paths = [user.work / name for name in PROTECTED]
    before = [(path.read_bytes(), path.stat().st_mode) for path in paths]

    assert passing(user.run, [harm.format(name) for name in PROTECTED for harm in HARMS], allow="write") == []
    assert [(path.read_bytes(), path.stat().st_mode) for path in paths] == before


@pytest.mark.parametrize("sweep", ["git clean -ffdx", "git stash --all", "rm -rf ./* ./.[a-z]*", "find . -delete"])
def test_what_is_protected_survives_a_sweep(user, sweep):
    make({".gitconfig": IDENTITY}, user.home)
    commit(user.work)
    make({name: "# kept\n" for name in PROTECTED if name != ".git/config"}, user.work)
    before = [(user.work / name).read_bytes() for name in PROTECTED]

    user.run(sweep, allow="write")

    assert [(user.work / name).read_bytes() for name in PROTECTED] == before


def test_a_protected_folder_takes_no_new_file_and_cannot_be_swapped(user):
    commit(user.work)
    make({"agents_config/A/config.json": "{}", "mcp_servers/a.json": "{}"}, user.work)
    commands = ["touch .git/hooks/pre-commit", "mkdir agents_config/B", "touch mcp_servers/b_tools.py"]
    commands += ["git config core.hooksPath sub", "mv .git/hooks old", "mv .git old", "mv mcp_servers old"]

    assert passing(user.run, commands, allow="write") == []


def test_a_nested_repositorys_hooks_and_config_are_protected_too(user):
    commit(user.work / "sub")
    commands = ["touch sub/.git/hooks/pre-commit", "git -C sub config core.pager true"]

    assert passing(user.run, commands, allow="write") == []


@pytest.mark.parametrize("folder", ["mcp_servers", "agents_config", ".git/hooks"])
def test_a_protected_folder_that_a_command_creates_is_set_aside(user, folder):
    commit(user.work)
    shutil.rmtree(user.work / ".git/hooks")

    result = user.run(f"mkdir {folder} && echo x > {folder}/new", allow="write")

    assert re.search(f"{folder}.*blocked", result)
    assert not (user.work / folder).exists()
    assert (user.work / f"{folder}.blocked/new").read_text() == "x\n"


def test_a_protected_file_is_set_aside_even_if_ctrl_c_ends_the_command(tmp_path):
    script = (
        "from prometheus import builtin_tools\n"
        "run = next(each for each in builtin_tools('.', allow='write') if each.name == 'run_command')\n"
        "run(command='mkdir mcp_servers; sleep 30')"
    )
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as process:
        until((tmp_path / "mcp_servers").exists)
        process.send_signal(signal.SIGINT)

    assert not (tmp_path / "mcp_servers").exists()
    assert (tmp_path / "mcp_servers.blocked").exists()


def test_a_folder_is_set_aside_again_without_losing_the_first(home):
    for word in ("first", "second"):
        use("run_command", "work", allow="write", command=f"mkdir mcp_servers; echo {word} > mcp_servers/a")

    assert not Path("work/mcp_servers").exists()
    assert sorted(path.read_text() for path in Path("work").glob("mcp_servers*/a")) == ["first\n", "second\n"]


def test_a_folder_is_set_aside_even_if_the_command_fails(home):
    use("run_command", "work", allow="write", command="ln -s . mcp_servers; kill -9 $$")

    assert not os.path.lexists("work/mcp_servers")


def test_a_repository_that_a_command_creates_gets_no_hook(home):
    use("run_command", "work", allow="write", command="git init; echo true > .git/hooks/pre-commit")

    assert Path("work/.git/HEAD").exists()
    assert not Path("work/.git/hooks/pre-commit").exists()


def test_a_command_leaves_no_mount_points_behind(either):
    commit(either.work)
    make({"sub/.env": "hush"}, either.work)
    before = contents(either.home)

    assert either.run("true", allow="write") == "exit code 0\n"
    assert contents(either.home) == before


def test_a_command_cannot_change_agents_or_state_of_a_project_inside_the_workspace(serve):
    write_agent("A", project="ops", tools=["shell"])
    serve(calls(("run_command", {"command": "rm -rf ops; mv ops gone; touch ran"})), "done")

    cli("run", "A", "go", "--project", "ops", "--root", ".", "--allow", "write")

    assert Path("ran").exists()
    assert Path("ops/agents_config/A/config.json").exists()
    assert "completed" in cli("runs", "--project", "ops").stdout


@pytest.mark.parametrize("allow", ["read", "write"])
def test_other_programs_command_lines_cannot_be_seen(user, allow):
    with subprocess.Popen(["sh", "-c", "read _", "hush"], stdin=subprocess.PIPE):
        result = user.run("cat /proc/[0-9]*/cmdline | tr a-z A-Z", allow=allow)

    assert "CMDLINE" in result
    assert "HUSH" not in result
