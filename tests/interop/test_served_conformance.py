"""The MCP conformance tool's scenarios for a server that has only tools. `-rP` shows each result."""

import json
import os
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from places import NODE, NPM_BIN

from support import Raw
from support.served_project import Project, clean_environment

LEGACY, MODERN = "2025-11-25", "2026-07-28"
BOTH = "tools-list tools-call-simple-text tools-call-error tools-call-with-progress dns-rebinding-protection"
SCENARIOS = {
    LEGACY: f"{BOTH} server-initialize ping server-session-lifecycle",
    MODERN: f"{BOTH} http-header-validation server-stateless caching",
}
FIXTURES = {  # the agents that the tool calls, and what their model says
    "test_simple_text": "This is a simple text response for testing.",
    "test_error_handling": Raw({"error": {"message": "This tool intentionally returns an error for testing"}}, 400),
    "test_tool_with_progress": "Done.",
}
OUT_OF_REACH = {  # checks that need diagnostic tools, prompts or resources
    "server-stateless": "sep-2575-server-rejects-undeclared-capability sep-2575-missing-capability-http-400 "
    "sep-2575-http-server-no-independent-requests-on-stream sep-2575-server-no-log-without-loglevel",
    "caching": "sep-2549-prompts-list-caching-hints sep-2549-resources-list-caching-hints "
    "sep-2549-resources-templates-list-caching-hints",
}


class Relay(BaseHTTPRequestHandler):
    """Adds what the tool has no option for: the token, and the `inputs` that every agent takes."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if b'"tools/call"' in body and (message := json.loads(body))["params"].get("name") in FIXTURES:
            message["params"]["arguments"] = {"inputs": message["params"]["name"]}
            body = json.dumps(message).encode()
        headers = {"Content_Type": None} | {k: v for k, v in self.headers.items() if k.lower() != "content-length"}
        answer = self.server.served.request(self.command, self.path, body, **headers)
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.headers["Content-Type"])
        self.send_header("Content-Length", str(len(answer.body)))
        self.end_headers()
        self.wfile.write(answer.body)

    do_GET = do_DELETE = do_POST

    def log_message(self, *args):
        """Quiet."""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with (
        Project(tmp_path_factory.mktemp("conformance")) as project,
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        for name, reply in FIXTURES.items():
            project.agent(name, inputs_description="Anything.")
            project.script(reply, prompt=name)
        relay.served = project.serve()
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_port}/mcp"
        relay.shutdown()


@pytest.mark.parametrize(("version", "scenario"), [(k, each) for k, v in SCENARIOS.items() for each in v.split()])
def test_the_server_conforms(url, tmp_path, version, scenario):
    command = [NPM_BIN / "conformance", "server", "--url", url, "--scenario", scenario, "--spec-version", version]
    env = clean_environment(PATH=f"{NODE}{os.pathsep}{os.environ['PATH']}", DO_NOT_TRACK="1")

    done = subprocess.run([*command, "-o", tmp_path], env=env, capture_output=True, text=True, timeout=120)

    checks = [check for path in tmp_path.rglob("checks.json") for check in json.loads(path.read_text())]
    assert checks, done.stdout + done.stderr
    print(version, scenario, dict(Counter(check["status"] for check in checks)))
    faults = {each["id"]: each.get("errorMessage") for each in checks if each["status"] in ("FAILURE", "WARNING")}
    assert faults.keys() == set(OUT_OF_REACH.get(scenario, "").split()), json.dumps(faults, indent=1)
