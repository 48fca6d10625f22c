"""What Anvil's own process leaves out in order to start quickly."""

import subprocess

from tests.support.editor import ANVIL


def test_a_plain_prompt_imports_nothing_heavy(model, repo, monkeypatch):
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    done = subprocess.run([*ANVIL, "-p", "go"], cwd=repo, capture_output=True, text=True, check=True)
    imported = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    assert done.stdout == "done\n"
    heavy = {"httpx", "httpx2", "email", "rich", "anvil.mcp.server", "anvil.sandbox", "anvil.changes"}
    assert {"asyncio", *heavy} & imported == {"asyncio"}


def test_a_new_session_over_acp_imports_nothing_that_only_a_prompt_needs(launch, monkeypatch):
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    editor = launch()
    editor.quit()
    imported = {line.split("'")[1] for line in editor.stderr.splitlines() if line.startswith("import '")}
    assert {"msgspec", "asyncio", "json", "rich"} & imported == {"msgspec"}
