"""`--until` with the real pytest, and a model that claims success too early."""

import os
import subprocess
import sys
from pathlib import Path

from support import calls, spawn
from support.builtin_calls import make


def test_a_run_ends_only_with_passing_tests(serve, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    shop = tmp_path / "shop"
    make({"shop.py": "def total(price, count):\n    return price + count\n"}, shop)
    make({"test_shop.py": "from shop import total\n\ndef test_total():\n    assert total(2, 3) == 6\n"}, shop)
    server = serve(
        "All tests pass.",
        calls(("edit_file", {"path": "shop.py", "old": "price + count", "new": "price ** count"})),
        "Now they really do.",
        calls(("edit_file", {"path": "shop.py", "old": "price ** count", "new": "count * price * 1"})),
        "Fixed.",
    )

    process = spawn("run", "Fix the total.", "--until", "pytest -q", "--allow", "write", cwd=shop)

    out, err = process.communicate(timeout=120)
    assert (process.returncode, out) == (0, "Fixed.\n"), err
    assert "assert 5 == 6" in server.requests[1]["messages"][-1]["content"]
    assert "assert 8 == 6" in server.requests[3]["messages"][-1]["content"]
    assert subprocess.run(["pytest", "-q"], cwd=shop, capture_output=True, check=False).returncode == 0
