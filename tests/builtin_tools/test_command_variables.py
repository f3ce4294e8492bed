"""Which variables a command gets at each level."""

import os
from pathlib import Path

import pytest

from support import calls, cli, write_agent
from support.builtin_calls import use


@pytest.mark.parametrize("allow", ["read", "write", "full"])
def test_a_variable_whose_value_is_secret_reaches_only_a_full_command(allow, monkeypatch, value):
    secret = {
        "DATABASE_URL": f"postgres://app:{value}@db.invalid/app",
        "STORAGE": f"AccountName=shop;AccountKey={value};EndpointSuffix=core.invalid",
        "ALERTS": f"https://hooks.chat.invalid/services/{value}",
        "BILLING": f"sk_live_{value}",
        "PLAIN_PASSWORD": "postgres",
    }
    plain = {"CACHE_URL": "redis://cache.invalid:6379/0", "BUILD": os.urandom(20).hex(), "MAX_TOKENS": "4096"}
    for variable in {**secret, **plain}.items():
        monkeypatch.setenv(*variable)

    names = set(use("run_command", allow=allow, command="env | cut -d= -f1").split("\n"))

    assert {*secret, *plain} - names == (set() if allow == "full" else set(secret))


def test_a_full_command_gets_a_secret_variables_value_and_the_model_does_not(monkeypatch, value):
    monkeypatch.setenv("DATABASE_URL", url := f"postgres://app:{value}@db.invalid/app")

    result = use("run_command", allow="full", command="printenv DATABASE_URL | tee seen")

    assert Path("seen").read_text() == f"{url}\n"
    assert result == "exit code 0\npostgres://app:[secret]@db.invalid/app\n"


@pytest.mark.parametrize("allow", ["read", "full"])
@pytest.mark.parametrize("end", ["", "\n"], ids=["plain", "with a line break"])
def test_no_command_gets_the_key_that_api_key_env_names(serve, monkeypatch, value, allow, end):
    server = serve(calls(("run_command", {"command": "env | cut -d= -f1"})), "done")
    monkeypatch.setenv("GATEWAY", value + end)
    write_agent("A", base_url=server.url, api_key_env="GATEWAY", tools=["shell"])

    cli("run", "A", "go", "--allow", allow)

    assert server.headers[0]["Authorization"] == f"Bearer {value}"
    assert set(server.results()[0].split("\n")) & {"PATH", "GATEWAY"} == {"PATH"}
