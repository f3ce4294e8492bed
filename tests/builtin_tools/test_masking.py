"""Secrets that are found in files and in URLs are masked, and what is no secret is not."""

import json
import re
from pathlib import Path

import pytest

from prometheus import AgentRunner, ScriptedModel, ToolCall
from support import calls, cli
from support.builtin_calls import git, make, told, use
from support.conversations import command, play, read

KEY = "<key>"  # In a table, it stands for the test's own `value`.


@pytest.fixture(autouse=True)
def in_the_workspace(home, monkeypatch):
    monkeypatch.chdir("work")


def shown(text):
    """What the model reads of a plain file with this text."""
    make({"plain": text})
    return use("read_file", path="plain")


@pytest.mark.parametrize(
    "url",
    [
        "https://me:{}@example.invalid/a.git",
        "postgresql+psycopg://app:{}@db.invalid:5432/app",
        "redis://:{}@cache.invalid",
        'broker = "amqp://app:{}@[::1]/",',
        "mongodb+srv://me%40work:{}@db.invalid/?tls=true",
    ],
)
@pytest.mark.parametrize("password", ["0123456789abcdefghij", "s3cr3t", "p%40ss-w0rd!"])
def test_a_password_in_a_url_is_masked_and_the_rest_is_kept(url, password):
    assert shown(url.format(password)) == url.format("[secret]")


def test_a_password_in_a_url_is_masked_in_any_tools_result(value):
    def where() -> str:
        return f"ftp://me:{value}@example.invalid"

    result = AgentRunner(ScriptedModel([ToolCall("where"), "done"]), [where]).run("go")

    assert told(result) == ["ftp://me:[secret]@example.invalid"]


@pytest.mark.parametrize(
    "text",
    [
        "postgres://user:password@localhost/db",
        'f"postgres://{user}:{pw}@{host}/db"',
        "https://me:$PW@example.invalid",
        "https://me:${DB_PASSWORD}@example.invalid",
        "https://me:<password>@example.invalid",
        "https://%s:%s@example.invalid",
        "https://me:{{ password }}@example.invalid",
        "ssh://git@example.invalid:22/a.git",
        "git@example.invalid:me/a.git",
        "http://localhost:8080/@vite/client",
        "http://localhost:8080?to=me@example.invalid",
        '["http://localhost:8080","me@example.invalid"]',
        "docker://python:3.12@sha256:0123456789abcdef",
    ],
    ids=lambda text: text.replace("://", " "),  # pytest puts the id in the environment, where it would be found.
)
def test_a_url_without_a_real_password_is_left_alone(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("remote.origin.url", f"https://me:{KEY}@example.invalid/a.git"),
        ("remote.origin.url", f"https://ghp_{KEY}@example.invalid/a.git"),
        (f"url.https://oauth2:{KEY}@example.invalid/.insteadOf", "https://example.invalid/"),
        ("http.https://example.invalid/.extraheader", f"AUTHORIZATION: basic {KEY}"),
        ("github.token", KEY),
        ("sendemail.smtpPass", KEY),
    ],
)
@pytest.mark.parametrize("file", [".git/config", "../home/.gitconfig", "../home/.config/git/config"])
def test_a_key_in_gits_config_is_masked(file, name, setting, value):
    git("init")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    git("config", "--file", file, name.replace(KEY, value), setting.replace(KEY, value))

    result = use("run_command", command="git config --list; git remote -v")

    assert "[secret]" in result
    assert value not in result


def test_a_key_in_a_file_that_gits_config_includes_is_masked(home, value):
    make({".gitconfig": "[include]\npath = .gitconfig.local\n", ".gitconfig.local": f"[hub]\ntoken = {value}\n"}, home)

    assert use("run_command", command="git config hub.token") == "exit code 0\n[secret]\n"


def test_the_rest_of_gits_config_is_not_masked(home):
    settings = "[user]\nemail = somebody@example.invalid\n[credential]\nhelper = cache --timeout=3600\n"
    make({".gitconfig": settings + "[gpg]\nkeyFile = /home/me/keys/signing.pub\n"}, home)

    assert "[secret]" not in use("run_command", command="git config --list")


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"SERVICE_API_KEY": KEY}},
        {"command": "x", "args": ["--api-key", KEY]},
        {"command": "x", "args": [f"--token={KEY}"]},
        {"command": "x", "env": {"SERVICE_TOKEN": f"${{UNSET:-{KEY}}}"}},
        {"url": "https://example.invalid/mcp", "headers": {"Authorization": f"Bearer {KEY}"}},
        {"url": "https://example.invalid/mcp", "headers": {"X-Api-Key": KEY}},
        {"url": f"https://example.invalid/mcp?api_key={KEY}"},
    ],
    ids=["env", "argument", "joined argument", "default", "bearer", "header", "query"],
)
def test_a_key_in_an_mcp_file_is_masked(entry, value):
    make({"mcp_servers/any.json": json.dumps({"mcpServers": {"s": entry}}).replace(KEY, value)})

    result = use("read_file", path="mcp_servers/any.json")

    assert "[secret]" in result
    assert value not in result


@pytest.mark.parametrize("path", [".mcp.json", ".vscode/mcp.json", ".cursor/mcp.json"])
def test_a_key_in_another_hosts_mcp_file_is_masked(path, value):
    make({path: json.dumps({"servers": {"s": {"command": "x", "env": {"SERVICE_TOKEN": value}}}})})

    assert value not in use("read_file", path=path)


def test_a_key_in_a_python_server_file_is_masked(value):
    make({"mcp_servers/a_mcp_server.py": f'params = {{"command": "x", "env": {{"SERVICE_TOKEN": "{value}"}}}}\n'})

    assert value not in use("search_files", pattern="TOKEN")


def test_a_key_in_the_projects_mcp_file_is_masked_in_another_workspace(serve, value):
    make({"../ops/mcp_servers/a.json": json.dumps({"servers": {"s": {"command": "x", "env": {"A_KEY": value}}}})})
    make({"log": value})
    server = serve(calls(("read_file", {"path": "log"})), "done")

    cli("run", "go", "--project", "../ops", "--root", ".")

    assert server.requests[1]["messages"][-1]["content"] == "[secret]"


def test_the_rest_of_an_mcp_file_is_not_masked():
    env = {"SERVICE_TOKEN": "${SERVICE_TOKEN_OF_MINE}", "LOG_FORMAT": "structured-json-lines"}
    text = json.dumps({"mcpServers": {"s": {"command": "npx", "args": ["@example/server-files@1.2.3"], "env": env}}})
    make({"mcp_servers/a.json": text})

    assert use("read_file", path="mcp_servers/a.json") == text


SECRET_FILES = {
    ".env": f"API_KEY={KEY}\n",
    "a b/c/.env.local": f'export DB_PASSWORD="{KEY}"  # rotate\r\n',
    "prod.env": f"\ufeffCLIENT_SECRET = '{KEY}'",
    "web/.npmrc": f"//registry.invalid/:_authToken={KEY}\n",
    ".pypirc": f"[pypi]\npassword: {KEY}\n",
    ".aws/credentials": f"[default]\naws_secret_access_key = {KEY}\n",
    "credentials.json": json.dumps({"installed": {"client_secret": KEY}}),
    "infra/prod.tfvars": f'db_password = "{KEY}"\n',
    "infra/terraform.tfstate": json.dumps({"resources": [{"attributes": {"secret_key": KEY}}]}, indent=2),
}


@pytest.mark.parametrize("path", SECRET_FILES)
def test_a_value_from_a_secret_file_is_masked_wherever_it_turns_up(path, value):
    make({path: SECRET_FILES[path].replace(KEY, value), "log": f"<{value}>"})

    results = play(read("log"), ToolCall("search_files", {"pattern": "<"}), command("cat log"))

    assert results == ["<[secret]>", "log:1:<[secret]>", "exit code 0\n<[secret]>"]


def test_a_value_from_a_secret_file_is_masked_at_full(value):
    make({"sub/.env": f"API_KEY={value}\n"})

    assert use("run_command", allow="full", command="cat sub/.env") == "exit code 0\nAPI_KEY=[secret]\n"


def test_a_value_that_is_changed_during_a_run_is_masked(value):
    make({"sub/.env": "API_KEY=the-old-one-0123456789\n", "log": value})

    results = play(read("a"), lambda last: make({"sub/.env": f"API_KEY={value}\n"}) or read("log"))

    assert results[-1] == "[secret]"


PLAIN_SETTINGS = {
    "APP_NAME": "customer-portal-2024",
    "AUTH_URL": "https://api.example.invalid/auth",
    "AUTH_HOST": "localhost:8080",
    "AUTH_ENABLED": "true",
    "AUTH_PROVIDER": "keycloak",
    "AUTH_USER_MODEL": "accounts.CustomUser",
    "TOKEN_TTL": "86400000",
    "SSL_KEY_PATH": "certs/server-2024.key",
    "SECRET_NAME": "prod/payments-v2",
    "DB_PASSWORD": "postgres",
    "API_KEY": "changeme",
    "PARTITION_KEY": "organization_id",
    "TOKEN_HEADER": "Authorization",
}


@pytest.mark.parametrize(("name", "value"), PLAIN_SETTINGS.items())
@pytest.mark.parametrize("place", ["environment", "file"])
def test_a_setting_that_is_no_secret_masks_nothing(place, name, value, monkeypatch):
    if place == "file":
        make({".env": f"{name}={value}\n"})
    else:
        monkeypatch.setenv(name, value)
    text = f"{value} and https://api.github.invalid"

    assert shown(text) == text


def test_the_name_of_a_field_in_terraforms_state_masks_nothing():
    make({"terraform.tfstate": '{"hash_key": "customer_number", "tag": [{"key": "environment_name"}]}'})

    assert shown("customer_number, environment_name") == "customer_number, environment_name"


def test_prose_after_the_heading_of_a_private_key_is_not_masked():
    text = "It starts with -----BEGIN PRIVATE KEY----- and goes on for many lines\n\nNext paragraph"

    assert shown(text) == text


def test_a_value_with_spaces_is_masked_whole(value):
    make({".env": f"MAIL_PASSWORD=abcd efgh {value}\n"})

    assert shown(f"<abcd efgh {value}>") == "<[secret]>"


def test_the_values_of_an_example_file_mask_nothing():
    make({".env.example": (text := "API_KEY=put-your-key-here-123\n")})

    assert use("read_file", path=".env.example") == text


@pytest.mark.parametrize(
    "path", ["terraform.tfstate", "b/x.tfstate.backup", "b/x.tfstate.1700000000.backup", "x.tfvars", "x.tfvars.json"]
)
def test_terraforms_state_and_variables_are_secret_files(path):
    make({path: "hush"})

    assert re.match("error:.*secret", use("read_file", path=path))
    assert path not in use("search_files", pattern="hush")


@pytest.mark.parametrize("path", ["main.tf", "variables.tf", "terraform.tfvars.example", ".terraform.lock.hcl"])
def test_terraforms_code_is_not(path):
    make({path: "text"})

    assert use("read_file", path=path) == "text"


# -- Names that Windows or macOS take for a protected one


@pytest.mark.parametrize(
    "path", [".env ", "tls.key.", "b/.NETRC. .", ".prometheus./token", ".aws /credentials", ".ſſh/config", "a.\u212aey"]
)
def test_another_spelling_of_a_secret_file_is_refused(path):
    make({path: "hush"})

    assert re.match("error:.*secret", use("read_file", path=path))


@pytest.mark.parametrize(
    "path", [".git./config", ".Git /hooks/x", "MCP_Servers./a_tools.py", "agentſ_config/A/x", ".huſky/x", ".ßh./x"]
)
def test_another_spelling_of_a_protected_path_is_not_written_unasked(path):
    assert re.match("needs_approval|error:.*secret", use("write_file", path=path, content="x"))
    assert not Path(path).exists()
