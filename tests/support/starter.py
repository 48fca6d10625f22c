"""The ``starter`` fixture: the embedded model, downloaded once for all runs and workers."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from anvil.config.app_dirs import AppDirs
from anvil.providers.local import STARTER, installed

OBTAIN = """
import pathlib, sys
from anvil.providers.local.child import Library
Library(pathlib.Path(sys.argv[1]), print).obtain(sys.argv[2])
"""


@functools.cache
def _obtain(models):
    command = [sys.executable, "-c", OBTAIN, models, STARTER]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def starter(home, monkeypatch):
    """Puts the model in this test's ANVIL_HOME, and gives its name for ``--model``."""
    if not installed():
        pytest.skip("the 'local' extra is not installed")
    shared = Path(tempfile.gettempdir(), f"anvil-tests-{os.getuid()}")
    shared.mkdir(mode=0o700, exist_ok=True)
    monkeypatch.setenv("HF_HOME", str(shared / "huggingface"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    done = _obtain(shared / "models")
    if "ConfigError" in (last_line := done.stderr.strip().rpartition("\n")[2]):
        pytest.skip(last_line.partition(": ")[2])
    assert done.returncode == 0, done.stderr
    cache = AppDirs.find(os.environ).cache
    cache.mkdir(parents=True, exist_ok=True)
    (cache / "models").symlink_to(shared / "models")
    return f"local::{STARTER}"
