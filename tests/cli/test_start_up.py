"""What Anvil's own process leaves out in order to start quickly."""

import subprocess
import sys

from tests.support.editor import ANVIL


def test_a_prompt_imports_neither_httpxs_command_line_nor_an_mcp_server(model, repo, monkeypatch):
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    done = subprocess.run([*ANVIL, "-p", "go"], cwd=repo, capture_output=True, text=True, check=True)
    imported = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    assert done.stdout == "done\n"
    assert {"httpx", "click", "rich", "pygments", "anvil.mcp.server"} & imported == {"httpx"}


def test_all_but_httpx_can_import_click():
    program = "from anvil.cli import start_up; start_up.begin(); import httpx, click; print(click.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "click\n"
