"""Names of held paths. The sandbox renames a protected path that nobody vouches for, and never removes it."""

from __future__ import annotations

import re

SUFFIX = ".anvil-held"

_ENDING = re.compile(r"(?:~\d+)?\.anvil-held(?=/|\Z)")


def held_name(name: str, number: int) -> str:
    """Return the name under which a path is held, where ``number`` counts the holds of that name from 1."""
    return f"{name}~{number}{SUFFIX}" if number > 1 else name + SUFFIX


def is_held(path: str) -> bool:
    """Tell whether a path is held, or lies in a held folder."""
    return SUFFIX in path and bool(_ENDING.search(path))


def unheld(path: str) -> str:
    """Return the path as it was before it, or a folder above it, was held. Rules are matched against that."""
    return _ENDING.sub("", path) if SUFFIX in path else path
