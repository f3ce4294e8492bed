"""Ordinary work passes in the sandbox, and is granted no more than it needs."""

import os
import re
import select
import socket
import tempfile
from pathlib import Path

import pytest

from support.builtin_calls import git, make, use
from support.conversations import command, play
from support.sandboxes import IDENTITY, commit, passing

OWN_PORTS = """
import socket
for family, host in (socket.AF_INET, "127.0.0.1"), (socket.AF_INET, "localhost"):
    with socket.create_server((host, 0), family=family) as server:
        socket.create_connection((host, server.getsockname()[1])).sendall(b"tcp")
        print(server.accept()[0].recv(9).decode())
"""
POOLS = """
import multiprocessing
if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool, multiprocessing.get_context("fork").Manager() as manager:
        print(manager.list(pool.map(abs, [-1, -2])))
"""


@pytest.fixture
def repository(either):
    """`work` is a repository, and the workspace will be `work/sub`."""
    make({".gitconfig": IDENTITY}, either.home)
    make({".gitignore": "*.log\n.env\n.venv/\nnode_modules/\n", "other/c": "text\n", "gone": ""}, either.work)
    commit(either.work)
    return either.work


def test_git_status_in_a_subfolder_says_what_it_says_outside_but_for_secret_files(either, repository):
    make({"a": "changed\n", "sub/b": "changed\n", "other/new": "", "new/d": "", "sub/new": "", "x.log": ""}, repository)
    (repository / "gone").unlink()
    outside = git("status", "--short", "--branch", root=repository / "sub")
    make({".env": "hush", "sub/.env": "hush", "sub/tls.key": "hush", "other/id_rsa": "hush"}, repository)

    assert either.run("git status --short --branch", root=repository / "sub") == f"exit code 0\n{outside}"


def test_git_status_obeys_the_users_own_ignore_file(either, repository):
    make({".gitconfig": "[core]\nexcludesFile = ~/dotfiles/ignored\n", "dotfiles/ignored": "*.swp\n"}, either.home)
    make({"a.swp": ""}, repository)

    assert either.run("git status --short") == "exit code 0\n"


def test_git_obeys_settings_that_are_included_from_another_folder(either, repository):
    make({".gitconfig": "[include]\npath = ~/dotfiles/git\n", "dotfiles/git": "[user]\nname = Me\n"}, either.home)

    assert either.run("git config user.name") == "exit code 0\nMe\n"


def test_git_looks_back_from_a_subfolder(either, repository):
    make({"a": "changed\n"}, repository)
    commands = ["git log | grep First", "git diff | grep changed", "git show HEAD:other/c", "git blame ../other/c"]

    assert passing(either.run, commands, root=repository / "sub") == commands


def test_from_a_subfolder_git_changes_nothing_and_the_hint_names_the_root(either, repository):
    result = either.run("echo new > b && git commit -qam Second", root=repository / "sub", allow="write")

    assert result.endswith(f"--root {repository}.]")
    assert git("-c", "safe.directory=*", "log", "--format=%s", root=repository) == "First\n"


def test_a_file_above_that_the_user_commits_during_a_run_can_be_compared(home):
    make({"work/sub/b": "", "work/new": "one\n"})
    commit("work", "sub")

    def after_a_commit(last):
        commit("work")
        make({"work/new": "two\n"})
        return command("git diff")

    assert "+two" in play(command("true"), after_a_commit, root="work/sub")[-1]


def test_a_checkout_from_a_subfolder_changes_no_file_above_it_and_says_why(home):
    make({"work/sub/b": ""})
    commit("work")
    git("branch", "old", root="work")
    make({"work/a": "changed\n"})
    git("commit", "-am", "Second", root="work")

    result = use("run_command", "work/sub", allow="write", command="git checkout old")

    assert Path("work/a").read_text() == "changed\n"
    assert "`access`" in result


def test_a_command_has_a_tmp_of_its_own(monkeypatch):
    name = f"/tmp/{os.urandom(8).hex()}"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # A workspace in /tmp leaves that read-only.
        monkeypatch.setenv("HOME", f"{folder}/home")
        monkeypatch.setenv("PATH", os.defpath)  # So does a Python in /tmp, such as this checkout's.
        monkeypatch.setattr("sys.prefix", "/usr")
        monkeypatch.setattr("sys.base_prefix", "/usr")

        assert use("run_command", folder, command=f"echo x > {name} && cat {name}") == "exit code 0\nx\n"
    assert not os.path.exists(name)


def test_a_commit_works_in_a_linked_worktree(either, repository):
    git("worktree", "add", "../linked", root=repository)
    script = "echo new > a && git commit -qam Second && git log --format=%s linked"

    assert either.run(script, root=either.home / "linked", allow="write") == "exit code 0\nSecond\nFirst\n"


def test_a_linked_worktree_cannot_change_its_repositorys_hooks_config_or_files(user):
    commit(user.work)
    git("worktree", "add", "../linked", root=user.work)
    commands = ["touch ../work/.git/hooks/pre-commit", "git config core.pager true", "echo x > ../work/a"]
    commands += ["echo 'gitdir: sub' > .git", "echo .. > ../work/.git/worktrees/linked/commondir"]

    assert passing(user.run, commands, root=user.home / "linked", allow="write") == []


def test_above_the_workspace_what_git_and_test_runners_need_can_be_read(either, repository):
    needed = ["pytest.ini", "pyproject.toml", "package.json", ".venv/lib/x.py", "node_modules/x/index.js"]
    make(dict.fromkeys(needed, "text"), repository)
    commands = [f"grep text ../{name}" for name in (*needed, "a", "other/c")]

    assert passing(either.run, commands, root=repository / "sub") == commands


@pytest.mark.parametrize("allow", ["read", "write"])
def test_above_the_workspace_nothing_else_can_be_read_and_nothing_changed(either, repository, allow):
    closed = ["diary", "x.log", "other/dump.sql", ".env", "other/.env", ".prometheus/token"]
    make(dict.fromkeys([*closed, "node_modules/x/index.js"], "hush"), repository)
    commands = [f"grep hush ../{name}" for name in closed]
    commands += ["echo x > ../a", "rm ../other/c", "touch ../new", "echo x > ../node_modules/x/index.js"]

    assert passing(either.run, commands, root=repository / "sub", allow=allow) == []


def test_from_a_subfolder_the_repositorys_hooks_and_config_cannot_be_changed(user):
    commit(user.work)
    commands = ["touch ../.git/hooks/pre-commit", "git config core.pager true", "mv ../.git/hooks ../.git/old"]

    assert passing(user.run, commands, root=user.work / "sub", allow="write") == []


@pytest.mark.parametrize("below", ["", "work"], ids=["at home", "above home"])
def test_a_repository_at_or_above_the_home_folder_is_not_granted(either, below):
    commit(either.home, "notes")
    commands = ["git show HEAD:notes", f"cat {either.home}/notes", f"cat {either.home}/.git/HEAD"]

    assert passing(either.run, commands, root=either.work / "sub", env={"HOME": str(either.home / below)}) == []


def test_a_git_file_that_names_another_repository_does_not_open_it(either):
    commit(either.home / "work-2")
    make({".git": f"gitdir: {either.home}/work-2/.git\n"}, either.work)

    assert passing(either.run, ["git show HEAD:a", "cat ../work-2/.git/HEAD"]) == []


def test_a_repositorys_settings_run_nothing_outside_the_sandbox(either):
    commit(either.work)
    git("config", "core.fsmonitor", f"touch {either.home}/ran; false", root=either.work)
    make({"sub/.env": "hush"}, either.work)

    either.run("git status")

    assert not (either.home / "ran").exists()


@pytest.mark.parametrize("allow", ["read", "write"])
def test_a_test_can_listen_on_a_loopback_of_its_own(user, allow):
    make({"ports.py": OWN_PORTS}, user.work)

    assert user.run(f"{user.python} ports.py", allow=allow) == "exit code 0\ntcp\ntcp\n"


def test_a_port_that_is_taken_on_the_machine_is_free_in_the_sandbox(user):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import _socket; _socket.socket().bind({server.getsockname()})"

        assert user.run(f'{user.python} -c "{code}"') == "exit code 0\n"


def test_multiprocessing_works(user):
    make({"pools.py": POOLS}, user.work)

    assert user.run(f"{user.python} pools.py") == "exit code 0\n[1, 2]\n"


@pytest.mark.parametrize("place", ["home", "repository", "PATH", "abstract"])
def test_a_unix_socket_of_the_machine_is_out_of_reach(either, repository, place):
    (either.home / "bin").mkdir()
    folders = {"home": either.home, "repository": repository, "PATH": either.home / "bin"}
    address = f"\0{either.home}" if place == "abstract" else str(folders[place] / "daemon.sock")
    code = f"import _socket; print('tried'); _socket.socket(_socket.AF_UNIX).connect({address!r})"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        script = f'{either.python} -c "{code}"'
        path = either.run("echo $PATH").split("\n")[1]

        result = either.run(script, root=repository / "sub", allow="write", env={"PATH": f"{path}:{either.home}/bin"})

        assert "tried" in result
        assert not select.select([server], [], [], 0)[0]


def test_shared_memory_is_the_commands_own(user):
    name = f"/dev/shm/{user.home.name}"
    try:
        assert user.run(f"echo x > {name} && cat {name}") == "exit code 0\nx\n"
        assert not os.path.exists(name)
    finally:
        Path(name).unlink(missing_ok=True)


def test_a_path_that_is_not_granted_does_not_exist(user):
    assert passing(user.run, ["test -e ~/notes", "test -e ~/.ssh", "test -e ../work-2", "test -e a"]) == ["test -e a"]


PACKAGES = [
    ".cargo/registry/src/index/left-1.0.0/src/lib.rs",
    ".cargo/git/checkouts/left/lib.rs",
    ".rustup/toolchains/stable/lib/rustlib/components",
    "go/pkg/mod/example.invalid/left@v1.0.0/left.go",
    ".m2/repository/left/left/1.0/left.pom",
    ".gradle/caches/modules-2/files-2.1/left/left.pom",
    ".nuget/packages/left/1.0.0/left.nuspec",
]
CREDENTIALS = [
    ".cargo/credentials.toml",
    ".cargo/credentials",
    ".m2/settings.xml",
    ".gradle/gradle.properties",
    ".nuget/NuGet/NuGet.Config",
    ".gem/credentials",
    ".npmrc",
    ".pypirc",
    ".docker/config.json",
    ".config/gh/hosts.yml",
    ".config/git/credentials",
    ".git-credentials",
]


@pytest.mark.parametrize("allow", ["read", "write"])
def test_downloaded_packages_can_be_read_but_not_changed_and_credentials_stay_closed(either, allow, monkeypatch):
    for name in ("CARGO_HOME", "RUSTUP_HOME", "GOPATH", "GOMODCACHE", "GRADLE_USER_HOME"):
        monkeypatch.delenv(name, raising=False)
    make(dict.fromkeys([*PACKAGES, *CREDENTIALS], "text"), either.home)
    reads = [f"grep text ~/{name}" for name in PACKAGES]
    others = [f"grep text ~/{name}" for name in CREDENTIALS] + [f"echo x >> ~/{name}" for name in PACKAGES]

    assert passing(either.run, reads + others, allow=allow) == reads


@pytest.mark.parametrize("script", ["false", "grep absent a", "echo '1 failed'; exit 1", "no-such-program", "cat b"])
def test_every_failure_ends_with_one_line_on_what_was_withheld(home, script):
    result = use("run_command", "work", command=script)

    assert re.match("exit code [1-9]", result)
    assert re.fullmatch(r"\[This ran with read access, without: the network.*`access`\.]", result.split("\n")[-1])
