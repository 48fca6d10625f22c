"""A project's instructions to its coding agents: ``AGENTS.md``, else ``CLAUDE.md``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from anvil.catalog.files import Files, encodable


def read_instructions(files: Files, project: Sequence[Path]) -> str:
    """Join the file of each directory, from the project's root down."""
    sections: dict[str, str] = {}
    for folder in project:
        path = next(filter(os.path.lexists, (folder / "AGENTS.md", folder / "CLAUDE.md")), None)
        if path is None:
            continue
        target = os.path.realpath(path)
        if not Path(target).is_relative_to(project[0]):
            files.skip(str(path), "it is a link to a file outside the project")
        elif text := files.load(str(path), _strip):
            heading = encodable(f"# Instructions from {path.relative_to(project[0])}")
            sections.setdefault(target, f"{heading}\n\n{text}")
    return "\n\n".join(sections.values())


def _strip(path: str, text: str) -> str:
    return text.strip()
