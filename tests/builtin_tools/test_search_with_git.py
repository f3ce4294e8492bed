"""search_files leaves out what git ignores."""

import os
import random
import re
from pathlib import Path

import pytest

from support.builtin_calls import git, make, use
from support.sandboxes import commit


def listed(root=".", **arguments):
    return set(use("search_files", root, pattern="", **arguments).split("\n")) - {"no matches"}


def seen_by_git():
    return set(git("ls-files", "-z", "--others", "--exclude-standard").split("\0")) - {""}


def test_a_gitignore_above_the_workspace_counts():
    git("init")
    make({".gitignore": "*.log\n/app/build/\n", "app/a": "", "app/b.log": "", "app/build/c": ""})

    assert listed("app") == {"a"}


def test_a_workspace_that_the_repository_above_ignores_is_still_searched():
    git("init")
    make({".gitignore": "scratch/\n", "scratch/app/a": "", "scratch/app/sub/b": ""})

    assert listed("scratch/app") == {"a", "sub/b"}


def test_the_users_own_ignore_file_counts(home):
    make({".config/git/ignore": "*.swp\n"}, home)
    make({"work/a.swp": ""})
    git("init", root="work")

    assert listed("work") == {"a"}


def test_a_tracked_file_is_searched_whatever_the_rules_say():
    make({".gitignore": "build/\n", "build/kept": "", "build/made": "", "node_modules/patched": ""})
    commit(".", "build/kept", "node_modules")

    assert listed() == {".gitignore", "build/kept", "node_modules/patched"}


@pytest.mark.parametrize("is_in_a_repository", [True, False])
def test_a_nested_repository_has_only_its_own_rules(is_in_a_repository):
    make({".gitignore": "*.log\n", "lib/.gitignore": "*.tmp\n", "a.tmp": "", "lib/b.log": "", "lib/c.tmp": ""})
    for folder in ["lib", "."] if is_in_a_repository else ["lib"]:
        git("init", root=folder)

    assert listed() == {".gitignore", "a.tmp", "lib/.gitignore", "lib/b.log"}
    assert listed(path="lib") == {"lib/.gitignore", "lib/b.log"}


def test_without_git_dependency_folders_are_skipped_and_named(monkeypatch):
    git("init")
    make({".gitignore": "*.log\n", "a.log": "needle", "node_modules/b": "needle"})
    monkeypatch.setenv("PATH", os.path.abspath("nowhere"))

    assert re.fullmatch(r"a\.log:1:needle\n\[.*skipped: node_modules\.]", use("search_files", pattern="needle"))


def test_a_search_runs_no_program_of_the_repositorys(monkeypatch):
    git("init")
    git("config", "core.fsmonitor", "touch ran; false")
    make({"bin/git": "#!/bin/sh\ntouch ran\n"})
    Path("bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)

    assert listed() == {"bin/git"}
    assert not Path("ran").exists()


def test_rules_from_above_and_from_the_repository_count_in_a_subfolder():
    git("init")
    make({".gitignore": "*.log\n", ".git/info/exclude": "*.tmp\n", "sub/.gitignore": "!keep.log\n.gitignore\n"})
    make(dict.fromkeys(["sub/a.log", "sub/keep.log", "sub/b.tmp"], ""))

    assert listed(path="sub") == {"sub/keep.log"}


def test_an_ignored_folder_is_searched_when_it_is_named():
    git("init")
    make({".gitignore": "build/\n", "build/a": ""})

    assert listed(path="build") == {"build/a"}


@pytest.mark.parametrize(
    "rules",
    [
        "\ufeff*.log\r\n!keep.log\r\n",
        "#a\n\\!b\n",
        "\\#a\n",
        "*.log   \n",
        "end\\ \n",
        "sub/\n!sub/c.log\n",
        "sub/*\n!sub/deep\n",
        "*\n!*/\n!*.log\n",
        "sub/**/\n",
        "/**\n!sub\n",
        "sub[!x]c.log\n",
        "[[:digit:]]\n",
        "[^a-z]\n",
        "{7,d}\n",
        "*b**/d\n",
    ],
)
def test_the_corners_of_gitignore_are_read_as_git_reads_them(rules):
    make(dict.fromkeys(["a.log", "keep.log", "#a", "!b", "end ", "7", "sub/c.log", "sub/deep/d"], ""))
    make({".gitignore": rules})
    git("init", "--template=")

    assert listed() == seen_by_git()


def test_random_gitignore_files_hide_what_git_hides():
    chance = random.Random(4)
    names, parts = ["a", "b", "ab", "a.c"], ["a", "b", "ab", "*", "**", "?", "a*", "*b", "*.c", "[ab]", "[!a]", "a?c"]

    def rule():
        body = "/".join(chance.choices(parts, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!"]) + chance.choice(["", "", "/"]) + body + chance.choice(["", "", "/"])

    for case in range(60):
        for folder in ("", "a/"):
            make({f"{case}/{folder}.gitignore": "\n".join(rule() for _ in range(chance.randint(1, 4)))})
        for _ in range(8):
            folders = chance.choices(names[:2], k=chance.randrange(4))
            make({"/".join([str(case), *folders, chance.choice(names[2:])]): ""})
    git("init", "--template=")

    assert listed() == seen_by_git()
