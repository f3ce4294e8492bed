"""What a confined command gets of /opt and of a temporary folder, and how it learns what was withheld."""

import os
import re
import sys
from pathlib import Path

import pytest

from prometheus import ToolCall
from support import calls
from support.builtin_calls import make, use
from support.conversations import command, play
from support.sandboxes import run_under, with_mounts

PROGRAM = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/data"\n'
# Whatever of the machine's own /opt this interpreter needs is put back.
OWN_OPT = """
mkdir real && mount --rbind /opt real && mount -t tmpfs tmpfs /opt && cp -a opt/. /opt
for name in {}; do mkdir /opt/$name && mount --rbind real/$name /opt/$name; done
"""


@pytest.mark.parametrize("sandbox", ["", "landlock"], ids=["namespaces", "Landlock"])
def test_of_opt_only_what_the_programs_on_the_path_need_is_open(home, serve, monkeypatch, sandbox):
    for name in ("listed", "linked"):
        make({f"bin/{name}": PROGRAM, "lib/data": f"{name} works\n", "etc/settings": "hush"}, f"opt/{name}")
        Path(f"opt/{name}/bin/{name}").chmod(0o755)
    make({"opt/shop/orders.csv": "hush", "opt/shop/lib/data": "hush"})
    (home / "bin").mkdir()
    (home / "bin/linked").symlink_to("/opt/linked/bin/linked")
    monkeypatch.setenv("PATH", f"/opt/listed/bin:{home}/bin:{os.defpath}")
    monkeypatch.setenv("PROMETHEUS_SANDBOX", sandbox)
    places = [Path(each).resolve() for each in (sys.prefix, sys.base_prefix, __file__)]
    needed = " ".join({place.parts[2] for place in places if place.is_relative_to("/opt")})
    script = "listed; linked; cat /opt/{listed,linked}/etc/settings /opt/shop/{orders.csv,lib/data} 2>/dev/null; true"
    server = serve(calls(("run_command", {"command": script})), "done")

    done = run_under(with_mounts(OWN_OPT.format(needed)), "run", "go", "--root", "work")

    assert done.returncode == 0, done.stderr
    assert server.results() == ["exit code 0\nlisted works\nlinked works\n"]


@pytest.mark.parametrize("sandbox", ["", "landlock"], ids=["namespaces", "Landlock"])
def test_tmpdir_lasts_for_the_run_and_no_longer(home, monkeypatch, sandbox):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", sandbox)
    later = ToolCall("run_command", {"command": "cat $TMPDIR/note", "access": "read"})

    first, second = play(command("echo kept > $TMPDIR/note; echo $TMPDIR"), later, root="work", allow="write")

    assert second == "exit code 0\nkept\n"
    assert not os.path.exists(first.split("\n")[1])
    assert use("run_command", "work", command="ls -A $TMPDIR") == "exit code 0\n"


def test_tmpdir_is_removed_even_if_a_command_has_closed_a_folder_in_it(user):
    result = user.run("cd $TMPDIR && mkdir -p a/b && touch a/b/c && chmod 0 a/b && chmod 500 a && pwd")

    assert result.startswith("exit code 0\n/")
    assert not os.path.exists(result.split("\n")[1])


def test_the_hint_names_the_secret_files_and_variables_but_not_their_values(home, monkeypatch, value):
    make({"work/sub/.env": "hush"})
    for name in set(os.environ) - {"PATH", "HOME", "OPENAI_BASE_URL"}:  # A long list is cut.
        monkeypatch.delenv(name)
    monkeypatch.setenv("A_TOKEN", value)

    *output, hint = use("run_command", "work", allow="write", command="echo failed; false").split("\n")

    assert "".join(output) == "exit code 1failed"
    assert re.fullmatch(r"\[This ran with write.*hooks.*files sub/\.env; .*variables A_TOKEN\..*`access`\.]", hint)
    assert value not in hint


def test_the_hint_survives_a_long_output_and_a_timeout(home):
    assert use("run_command", "work", command="seq 100000; false").endswith("`access`.]")
    assert use("run_command", "work", command="sleep 60", timeout=1).endswith("`access`.]")


def test_with_read_only_the_hint_names_the_flag(home):
    assert use("run_command", "work", read_only=True, command="touch b").endswith("leave out --read-only.]")


def test_a_failure_at_full_has_no_hint(home):
    assert use("run_command", "work", allow="full", command="false") == "exit code 1\n"
