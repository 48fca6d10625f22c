"""The README's worked example."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_it_prints_what_the_readme_shows(project):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/merge_queue.py"], text=True)
    assert "returned" in printed
    assert "".join(f"   {line}\n" for line in printed.splitlines()) in (ROOT / "README.rst").read_text()
