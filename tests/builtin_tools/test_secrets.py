"""Secret files are refused, and secret values stay out of commands and tool results."""

import json
import os
import re
from pathlib import Path

import pytest

from prometheus import AgentRunner, OpenAIModel, ScriptedModel, ToolCall, builtin_tools
from support import calls, cli
from support.builtin_calls import PRIVATE_KEY, make, told, use

SECRET = "zq-0123456789-ABCDEFGHIJKLMNOPQRSTUVWXYZ"
SECRET_FILES = ".env .ENV .env.local sub/.env prod.env .envrc id_rsa keys/id_ed25519 tls.key .netrc .aws/credentials"


@pytest.mark.parametrize("path", [*SECRET_FILES.split(), ".prometheus/journal.db", "sub/.prometheus/token"])
def test_a_secret_file_is_refused_even_with_approval(path):
    make({path: "hush"})
    os.symlink(path, "link")
    attempts = {"read_file": {}, "search_files": {"pattern": "h"}, "edit_file": {"old": "h", "new": ""}}

    for name, arguments in {**attempts, "write_file": {"content": ""}}.items():
        for spelling in (path, "link"):
            assert re.match("error:.*secret", use(name, approve=bool, path=spelling, **arguments))
    assert Path(path).read_text() == "hush"


def test_a_search_passes_over_secrets():
    make({**dict.fromkeys([*SECRET_FILES.split(), ".prometheus/token", "real", "plain"], "hush"), "key": PRIVATE_KEY})
    os.symlink("real", ".env.production")

    assert use("search_files", pattern="hush") == "plain:1:hush"


@pytest.mark.parametrize("before", ["", "\n", "\ufeff", "Bag Attributes\n    localKeyID: 01\n"])
def test_a_private_key_is_known_by_its_content(before):
    make({"deploy": before + PRIVATE_KEY})

    assert re.match("error:.*secret", use("read_file", path="deploy"))


@pytest.mark.parametrize("path", [".env.example", "id_rsa.pub", "env.py", "keys.py", "monkey", "docs/environment.md"])
def test_a_file_that_only_looks_secret_can_be_read(path):
    make({path: "text"})

    assert use("read_file", path=path) == "text"


def test_a_virtual_environment_named_env_opens_no_other_env_file():
    make({".env/pyvenv.cfg": "text", "service/.env": "hush"})

    assert use("read_file", path=".env/pyvenv.cfg") == "text"
    assert re.match("error:.*secret", use("read_file", path="service/.env"))


def test_the_state_is_refused_wherever_it_is(monkeypatch):
    monkeypatch.setenv("PROMETHEUS_STATE", "state")
    make({"state/token": "hush"})

    assert re.match("error:.*secret", use("read_file", path="state/token"))


@pytest.mark.parametrize("allow", ["read", "full"])
def test_a_confined_command_gets_no_secret_variable_and_a_full_one_all_but_ours(allow, monkeypatch):
    hidden = "OPENAI_API_KEY PROMETHEUS_TOKEN GH_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD DB_PASS npm_config__authToken"
    hidden = dict.fromkeys([*hidden.split(), "GPG_PASSPHRASE", "MYSQL_PWD"], SECRET)
    hidden["DATABASE_URL"] = "postgres://me:pw@db.invalid/x"
    kept = {"KEYBOARD": "uk", "TOKENIZERS_PARALLELISM": "no", "GIT_AUTHOR_NAME": "Me", "SSH_AUTH_SOCK": os.getcwd()}
    for variable in {**hidden, **kept}.items():
        monkeypatch.setenv(*variable)
    names = set(use("run_command", allow=allow, command="env | cut -d= -f1").split("\n"))

    ours = {"OPENAI_API_KEY", "PROMETHEUS_TOKEN"}
    assert {*hidden, *kept} - names == (ours if allow == "full" else set(hidden))


def test_secret_values_are_masked_in_any_tools_result_or_error(monkeypatch):
    def fails():
        raise ValueError(f"<{SECRET}>")

    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": f"<{SECRET}>"})
    made = [ToolCall("read_file", {"path": "a"}), ToolCall("search_files", {"pattern": "<"}), ToolCall("fails")]
    model, events = ScriptedModel([[*made, ToolCall("run_command", {"command": "cat a"})], "done"]), []

    result = AgentRunner(model, [builtin_tools("."), fails]).run("go", on_event=events.append)

    assert ["<[secret]>" in each for each in told(result)] == [True] * 4
    assert SECRET not in json.dumps(events)


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("run_command", {"command": "cat a"}, "x" * (15_000 - 30) + SECRET + "x" * 50_000),
        ("read_file", {"path": "a"}, "x" * (22_500 - 30) + SECRET + "x" * 50_000),
        ("search_files", {"pattern": "^x"}, "x" * (400 - 30) + SECRET),
    ],
    ids=["run_command", "read_file", "search_files"],
)
def test_clipping_does_not_leave_most_of_a_secret_unmasked(name, arguments, text, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": text})

    assert SECRET[:20] not in use(name, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("run_command", {"command": "cat a"}, "x" * 50_000 + SECRET + "x" * (15_000 - 30)),
        ("search_files", {"pattern": "needle"}, SECRET + "x" * (200 - 30) + "needle"),
    ],
    ids=["run_command", "search_files"],
)
def test_clipping_does_not_leave_the_end_of_a_secret_unmasked(name, arguments, text, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": text})

    result = use(name, **arguments)

    assert "[secret]" in result
    assert SECRET[-12:] not in result


@pytest.mark.parametrize(("kept", "rest"), [(500, "\nmore"), (29_800, "")], ids=["among others", "alone"])
def test_cutting_a_long_line_does_not_leave_most_of_a_secret_unmasked(kept, rest, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": "x" * (kept - 30) + SECRET + "x" * 50_000 + rest})

    result = use("read_file", path="a")

    assert "[secret]" in result
    assert SECRET[:20] not in result


LOOKALIKES = {
    "start": f"see {SECRET[:12]}-and-more",
    "end": f"see more-and-{SECRET[-12:]} here",
    "long start": f"{SECRET[:30]}\nthe next line",
    "whole result": SECRET[:20],
}


@pytest.mark.parametrize("text", LOOKALIKES.values(), ids=LOOKALIKES)
def test_text_that_only_starts_or_ends_like_a_secret_is_left_alone(text, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": text})

    assert use("read_file", path="a") == text


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("run_command", {"command": "cat a"}), ("read_file", {"path": "a"})],
    ids=["run_command", "read_file"],
)
def test_a_clipped_result_keeps_a_lookalike_that_is_away_from_the_gap(name, arguments, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": LOOKALIKES["start"] + "x" * 100_000 + "\n" + LOOKALIKES["end"]})

    result = use(name, **arguments)

    assert "left out" in result
    assert LOOKALIKES["start"] in result
    assert LOOKALIKES["end"] in result


@pytest.mark.parametrize("variable", ["TOKEN_URL", "AUTH_SERVER", "KEY_VAULT_URL", "PASSWORD_RESET_PAGE"])
def test_a_plain_url_is_no_secret_whatever_its_variable_is_called(variable, monkeypatch):
    monkeypatch.setenv(variable, "https://login.invalid/token")
    text = "Get it from https://login.invalid/token, and use it at https://login.invalid/items."
    make({"a": text})

    assert use("read_file", path="a") == text


def test_a_command_gets_a_variable_that_holds_a_plain_url(monkeypatch):
    monkeypatch.setenv("TOKEN_URL", "https://login.invalid/token")

    assert use("run_command", command="echo $TOKEN_URL") == "exit code 0\nhttps://login.invalid/token\n"


@pytest.mark.parametrize(
    "url",
    [f"https://me:{SECRET}@login.invalid/token", f"https://login.invalid/token?code={SECRET}"],
    ids=["password", "query"],
)
def test_a_url_with_a_password_or_a_query_is_still_a_secret(url, monkeypatch):
    monkeypatch.setenv("TOKEN_URL", url)
    make({"a": url})

    assert SECRET not in use("read_file", path="a")
    assert "TOKEN_URL" not in use("run_command", command="env | cut -d= -f1").split("\n")


def test_a_secret_url_does_not_mask_other_urls_of_its_host(monkeypatch):
    monkeypatch.setenv("TOKEN_URL", f"https://login.invalid/token?code={SECRET}")
    make({"a": "https://login.invalid/items"})

    assert use("read_file", path="a") == "https://login.invalid/items"


def test_a_secret_that_is_set_after_the_runner_is_made_is_masked(monkeypatch):
    runner = AgentRunner(ScriptedModel([ToolCall("read_file", {"path": "a"}), "done"]), builtin_tools("."))
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": SECRET})

    assert told(runner.run("go")) == ["[secret]"]


def test_a_placeholder_key_masks_no_plain_words(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    monkeypatch.setenv("OTHER_API_KEY", "ollama")
    make({"a": "not-needed by ollama"})

    assert use("read_file", path="a") == "not-needed by ollama"


def test_a_key_that_is_given_in_code_is_masked(serve):
    make({"a": (key := "sk-given-in-code-0123")})
    serve(calls(("read_file", {"path": "a"})), "done")

    assert told(AgentRunner(OpenAIModel("m", api_key=key), builtin_tools(".")).run("go")) == ["[secret]"]


def test_the_command_line_keeps_a_key_out_of_prompts_events_and_state(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", (key := "sk-from-the-environment-0123"))
    make({"a": key})
    server = serve(calls(("read_file", {"path": "a"}), ("read_file", {"path": ".prometheus/journal.db"})), "done")

    done = cli("run", "look around", "--model-name", "m", "--json", "--log", "-vv")

    masked, refused = (each["content"] for each in server.requests[1]["messages"][-2:])
    assert masked == "[secret]" and refused.startswith("error:")
    assert key not in done.stdout + done.stderr
    assert not any(key.encode() in each.read_bytes() for each in Path(".prometheus").rglob("*") if each.is_file())


def test_a_file_to_which_a_secret_name_in_another_folder_links_is_refused():
    make({"conf/real.txt": "hush", "app/main.py": ""})
    os.symlink("../conf/real.txt", "app/.env")

    assert re.match("error:.*secret", use("read_file", path="conf/real.txt"))
    assert use("search_files", pattern="hush") == "no matches"
