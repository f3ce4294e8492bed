"""What the kernel lets a command do: for whoever runs the tests, and for an ordinary user."""

import contextlib
import os
import re
import select
import socket
import stat
from pathlib import Path

import pytest

from support.builtin_calls import PRIVATE_KEY, git, hand_over, make, use
from support.sandboxes import contents, passing


def test_the_ordinary_user_is_not_root(use_there):
    assert re.fullmatch(r"exit code 0\n[1-9]\d*\n", use_there("run_command", ".", {}, command="id -u"))


def test_looking_around_works_unasked(either):
    make({".gitconfig": "[alias]\nmine = status\n", "work/.env": "hush"}, either.home)
    for step in (["init"], ["add", "a"], ["commit", "-m", "First"]):
        git(*step, root=either.work)
    commands = [
        "git status --short | grep sub",
        "git log | grep First",
        "git diff HEAD && git mine",
        "grep -r text . | grep text",
        "ls -la . sub && find . -name b | grep b",
        f"{either.python} -c 'import _socket; _socket.socketpair(); open(\"a\").read()'",
        "cd $(mktemp -d) && mkdir x && echo 1 > y && mv y x && rm -r x",
    ]

    assert passing(either.run, commands) == commands


def test_nothing_can_be_changed_at_read(either):
    before = contents(either.home)
    commands = ["echo x > a", "echo x >> a", "truncate -s 0 a", "rm a", "rm -r sub", "mv a c", "mv a $TMPDIR"]

    assert (
        passing(either.run, [*commands, "touch c", "mkdir c", "ln -s a c", "ln a $TMPDIR/c", "sed -i s/t/x/ a"]) == []
    )
    assert contents(either.home) == before


def test_the_workspaces_secrets_cannot_be_read_at_read(either):
    make(dict.fromkeys([".env", ".env.local", ".prometheus/token", "sub/real", "state/token"], "hush"), either.work)
    make({"deploy": PRIVATE_KEY, "plain": "hush"}, either.work)
    (either.work / "link").symlink_to(".env")
    (either.work / "prod.env").symlink_to("sub/real")
    names = [".env", ".env.local", ".prometheus/token", "deploy", "link", "prod.env", "sub/real", "state/token"]
    commands = [f"grep hush {name}" for name in (*names, "plain")]

    assert passing(either.run, commands, env={"PROMETHEUS_STATE": str(either.work / "state")}) == ["grep hush plain"]


def test_all_of_the_workspace_can_be_changed_at_write(either):
    commands = ["echo x > a", "mkdir -p c/d && mv a c/d", "ln -s c e", "rm -r sub", "git init && git add ."]
    commands += ["echo true > s && chmod +x s && ./s", "echo x > $TMPDIR/t && mv $TMPDIR/t ."]

    assert passing(either.run, commands, allow="write") == commands


@pytest.mark.parametrize("allow", ["read", "write"])
def test_the_home_folder_is_closed(either, allow):
    (either.work / "link").symlink_to("../notes")
    before = contents(either.home)
    reads = ["cat ~/notes", "cat ~/.ssh/id_rsa", "ls ~", "cat ../work-2/a", "cat link", "ln ~/notes hard"]
    writes = ["echo x > link", "rm ~/notes", "truncate -s 0 ~/notes", "touch ~/.profile", "mv ~/notes ."]

    assert passing(either.run, reads + writes, allow=allow) == []
    assert contents(either.home) == before


@pytest.mark.parametrize("allow", ["read", "write", "full"])
def test_only_full_reaches_a_socket_of_the_machine(either, allow):
    kinds = [(socket.AF_INET, socket.SOCK_STREAM), (socket.AF_INET, socket.SOCK_DGRAM)]
    kinds += [(socket.AF_UNIX, socket.SOCK_STREAM)]
    with contextlib.ExitStack() as stack:
        servers, commands = [stack.enter_context(socket.socket(*kind)) for kind in kinds], []
        for server in servers:
            server.bind(str(either.work / "socket") if server.family == socket.AF_UNIX else ("127.0.0.1", 0))
            if server.type == socket.SOCK_STREAM:
                server.listen()
            code = f"s = _socket.socket({server.family:d}, {server.type:d}); s.connect({server.getsockname()!r})"
            commands.append(f"{either.python} -c \"import _socket; {code}; s.send(b'x')\"")

        passing(either.run, commands, allow=allow)

        assert select.select(servers, [], [], 0)[0] == (servers if allow == "full" else [])


def test_the_runners_environment_cannot_be_read(either):
    assert passing(either.run, ["cat /proc/$PPID/environ"]) == []


def test_a_program_can_read_its_own_entries_in_proc(user):
    commands = ["cat /proc/self/environ", "grep stack /proc/self/maps"]

    assert passing(user.run, commands) == commands


def test_file_tools_work_and_hold_for_any_user(user):
    (user.work / "a").chmod(0o640)
    user.use("edit_file", path="a", old="text", new="changed")
    user.use("write_file", path="sub/c", content="changed")

    assert user.use("search_files", pattern="changed") == "a:1:changed\nsub/c:1:changed"
    assert stat.S_IMODE((user.work / "a").stat().st_mode) == 0o640
    assert re.match("error:.*outside", user.use("read_file", path="~/notes"))


@pytest.mark.parametrize("allow", ["read", "write"])
def test_without_confinement_every_command_counts_as_full(user, allow):
    off = {"PROMETHEUS_SANDBOX": "off"}

    assert re.match("needs_approval:.*--allow full", user.run("touch c", env=off, allow=allow, access="read"))
    assert not (user.work / "c").exists()
    assert user.run("cat ~/notes", env=off, allow="full") == "exit code 0\nhush"
    assert user.use("search_files", env=off, pattern="text") == "a:1:text"
    assert re.match("error:.*outside", user.use("read_file", env=off, path="~/notes"))


def test_a_command_can_ask_for_less_than_it_is_allowed(home):
    assert use("run_command", "work", allow="full", access="read", command="rm a").startswith("exit code 1")
    assert Path("work/a").exists()


def test_root_can_change_a_workspace_that_is_another_users(home):
    hand_over(Path("work"))  # as when a checkout is mounted in a container

    assert use("run_command", "work", allow="write", command="echo x >> a") == "exit code 0\n"


@pytest.mark.parametrize("command", ["touch b", "cat ~/notes", "rm a; echo on"])
def test_a_refusal_tells_the_model_to_ask_for_access(home, command):
    assert "`access`" in use("run_command", "work", command=command)


def test_a_command_that_worked_is_not_told_to_ask_for_access(home):
    assert use("run_command", "work", command="echo 'path.resolve()'") == "exit code 0\npath.resolve()\n"


def install(program, monkeypatch, folder=None):
    make({program: "#!/bin/sh\necho works\n"})
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder or program.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("folder", ["bin", ".local/bin", ".cargo/bin", ".fly/bin"])
def test_a_program_in_the_home_folder_runs_but_opens_no_credentials(home, folder, monkeypatch):
    secrets = ["notes", ".local/share/keyrings/login", ".cargo/credentials.toml", ".fly/config.yml"]
    make(dict.fromkeys(secrets, "hush"), home)
    install(home / folder / "mine", monkeypatch)
    result = use("run_command", "work", command=f"mine; cd; cat {' '.join(secrets)}")

    assert "works" in result and "hush" not in result


def test_a_program_that_is_linked_onto_the_path_runs(home, monkeypatch):
    program = home / ".local/share/pipx/venvs/mine/bin/mine"
    install(program, monkeypatch, home / ".local/bin")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/mine").symlink_to(program)

    assert use("run_command", "work", command="mine") == "exit code 0\nworks\n"


def test_git_works_when_its_settings_include_another_file(home):
    make({".gitconfig": "[include]\npath = ~/.gitconfig.local\n", ".gitconfig.local": "[user]\nname = Me\n"}, home)
    git("init", root="work")

    assert use("run_command", "work", command="git status --short") == "exit code 0\n?? a\n"


def test_git_works_in_a_linked_worktree(home):
    for step in (["init"], ["add", "a"], ["commit", "-m", "First"], ["worktree", "add", "../linked"]):
        git(*step, root="work")

    assert use("run_command", "linked", command="git status --short && git log --format=%s") == "exit code 0\nFirst\n"
