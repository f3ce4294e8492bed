"""The official conformance tool's client scenarios that need only tools. `pytest -rP` shows their counts."""

import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from places import NODE, NPM_BIN

from support import REPO

DRIVER = Path(__file__).with_name("mcp_conformance_driver.py")
SCENARIOS = {
    "2025-06-18": "initialize tools_call",
    "2025-11-25": "initialize tools_call sse-retry json-schema-2020-12-preservation",
    "2026-07-28": "tools_call request-metadata http-standard-headers http-custom-headers http-invalid-tool-headers "
    "json-schema-ref-no-deref json-schema-2020-12-preservation",
}


@pytest.mark.parametrize(
    ("version", "scenario"), [(version, name) for version, names in SCENARIOS.items() for name in names.split()]
)
def test_the_client_conforms(version, scenario, tmp_path):
    options = ["--command", shlex.join([sys.executable, str(DRIVER)]), "--scenario", scenario]
    done = subprocess.run(
        [NODE / "node", NPM_BIN / "conformance", "client", *options, "--spec-version", version, "-o", tmp_path],
        env={**os.environ, "PYTHONPATH": str(REPO)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    (report,) = tmp_path.rglob("checks.json")
    checks = json.loads(report.read_text("utf-8"))
    counts = Counter(each["status"] for each in checks if each["status"] != "INFO")
    print(version, scenario, dict(counts))
    assert [each for each in checks if each["status"] in ("FAILURE", "WARNING")] == []
    assert counts["SUCCESS"] and done.returncode == 0, done.stdout + done.stderr
