"""Git and other everyday commands work at `write`, beside secret files and instructions."""

import shlex
from pathlib import Path

import pytest

from support.builtin_calls import PRIVATE_KEY, git, make, use
from support.conversations import command, play
from support.sandboxes import IDENTITY, commit

SECRETS = {".env": "hush", "sub/.env.local": "hush", "tls/site.key": PRIVATE_KEY, "deploy/.aws/credentials": "hush"}
TRACKED = ["a", "AGENTS.md", ".claude/skills/ship/SKILL.md", ".github/workflows/ci.yml"]
SHOUT = "find . -type f -exec cat {} + 2>/dev/null | tr a-z A-Z"


@pytest.fixture(autouse=True)
def repository(home, monkeypatch):
    """The current folder is a repository with secret files, which git neither tracks nor ignores."""
    make({".gitconfig": IDENTITY}, home)
    monkeypatch.chdir("work")
    make({**dict.fromkeys(TRACKED, "old\n"), "sub/b": "b\n"})
    commit(".")
    make(SECRETS)


def run(script):
    return use("run_command", allow="write", command=script)


def texts(names):
    return {name: Path(name).read_text() for name in names}


def committed():
    return git("show", "-z", "--name-only", "--format=").split("\0")[:-1]


@pytest.mark.parametrize("stash", ["git stash", "git stash --include-untracked"])
def test_a_stash_takes_the_users_changes_and_gives_them_back(stash):
    make(changed := dict.fromkeys(TRACKED, "new\n"))

    assert run(f"{stash} -q") == "exit code 0\n"
    assert texts(TRACKED) == dict.fromkeys(TRACKED, "old\n")
    assert run("git stash pop -q") == "exit code 0\n"
    assert texts([*TRACKED, *SECRETS]) == {**changed, **SECRETS}
    assert git("stash", "list") == ""


@pytest.mark.parametrize("tidy", ["git stash --include-untracked -q", "git clean -fdq"])
def test_git_clears_new_files_away_and_leaves_secrets_and_state_alone(tidy):
    kept = {**SECRETS, ".prometheus/.gitignore": "*\n", ".prometheus/token": "hush"}
    make({**kept, "new": ""})

    assert run(tidy) == "exit code 0\n"
    assert (Path("new").exists(), texts(kept)) == (False, kept)


def test_a_merge_changes_and_brings_instructions_and_skills():
    theirs = dict.fromkeys([*TRACKED, "CLAUDE.md", ".agents/skills/new/SKILL.md"], "theirs\n")
    git("switch", "-c", "topic")
    make(theirs)
    git("add", *theirs)
    git("commit", "-m", "Theirs")
    git("switch", "main")
    git("commit", "--allow-empty", "-m", "Ours")

    assert run("git merge --no-edit topic >/dev/null && git status --short") == "exit code 0\n"
    assert texts([*theirs, *SECRETS]) == {**theirs, **SECRETS}


def test_adding_all_commits_the_work_and_no_secret_file():
    result = run("echo new | tee AGENTS.md sub/new >/dev/null && git add -A && git commit -qm Second")

    assert result == "exit code 0\n"
    assert committed() == ["AGENTS.md", "sub/new"]
    assert texts(SECRETS) == SECRETS


@pytest.mark.parametrize("folder", ["a b", "[id]", "*", "x?", "#x", "!x", "x\\y", "it's", "é", "x ", "x\ny"])
def test_git_ignores_a_secret_file_under_an_odd_name_and_nothing_else(folder):
    make({f"{folder}/tls.key": PRIVATE_KEY, "i/tls.key.pub": "", "y": ""})
    script = "mkdir xx && echo text > xx/tls.key && git add -A && git commit -qm Second"

    assert run(script) == "exit code 0\n"
    assert committed() == ["i/tls.key.pub", "xx/tls.key", "y"]


@pytest.mark.parametrize(
    "files",
    [
        {".config/git/ignore": "*.swp"},
        {".gitconfig": f"{IDENTITY}[core]\nexcludesFile = ~/ignored\n", "ignored": "*.swp\n"},
        {".gitconfig": f'{IDENTITY}[core]\n\texcludesfile = "~/my ignores"\n', "my ignores": "*.swp\n"},
        {".gitconfig": f"{IDENTITY}[include]\npath = more\n", "more": "[core]\nexcludesFile = ~/x\n", "x": "*.swp\n"},
    ],
    ids=["default", "named", "quoted", "included"],
)
def test_beside_secret_files_the_users_own_ignore_file_is_still_obeyed(home, files):
    make(files, home)
    make({"a.swp": "", "new": ""})

    assert run("git status --short") == "exit code 0\n?? new\n"


def test_beside_secret_files_the_ignore_file_in_xdg_config_home_is_still_obeyed(home, monkeypatch):
    make({"settings/git/ignore": "*.swp\n"}, home)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "settings"))
    make({"a.swp": "", "new": ""})

    assert run("git status --short") == "exit code 0\n?? new\n"


def test_beside_secret_files_the_ignore_file_that_the_repository_names_is_still_obeyed():
    make({".git/ignored": "*.swp\n", "a.swp": "", "new": ""})
    git("config", "core.excludesFile", str(Path(".git/ignored").resolve()))

    assert run("git status --short") == "exit code 0\n?? new\n"


@pytest.mark.parametrize("folder", ["node_modules", "sub/node_modules"])
def test_a_dependency_folder_can_be_removed_whatever_it_holds(folder):
    make({"left/test/.env": "A=1", "left/test/site.pem": PRIVATE_KEY, "right/.npmrc": "a=1"}, folder)

    assert run(f"cat {folder}/left/test/.env && rm -rf {folder}") == "exit code 0\nA=1"
    assert not Path(folder).exists()


@pytest.mark.parametrize(
    "move", ["mv sub node_modules/", "mv sub/.env.local node_modules/", "mv tls __pycache__", "ln .env node_modules/x"]
)
def test_a_secret_is_not_uncovered_by_moving_it_into_a_dependency_folder(move):
    Path("node_modules").mkdir()

    results = play(command(f"{move}; {SHOUT}"), command(SHOUT), allow="write")

    assert all("OLD" in result and "HUSH" not in result for result in results)
    assert texts(SECRETS) == SECRETS


@pytest.mark.parametrize(("source", "target"), [("a", "sub/a"), ("sub/b", "b"), ("sub/b", "tls/b")])
def test_git_moves_a_file_into_and_out_of_a_folder_that_holds_a_secret(source, target):
    assert run(shlex.join(["git", "mv", source, target])) == "exit code 0\n"
    assert git("diff", "--cached", "--name-status") == f"R100\t{source}\t{target}\n"
