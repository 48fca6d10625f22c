"""Finds the program that the ``bifrost`` extra installs."""

from __future__ import annotations

import sys
from pathlib import Path


def find_executable() -> Path | None:
    """Read the distribution's own record. Importing ``importlib.metadata`` would slow every start."""
    for folder in filter(Path.is_absolute, map(Path, sys.path)):
        for record in folder.glob("brokk_bifrost-*.dist-info/RECORD"):
            for line in record.read_text("utf-8").splitlines():
                if (path := Path(line.rsplit(",", 2)[0])).name == "bifrost":
                    return (folder / path).resolve()
    return None
