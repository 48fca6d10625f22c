"""Deletes a folder that commands have worked in, as far as that can be done."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from anvil.core.held import is_held


def remove(path: Path) -> None:
    """A command, or an overlay, may have left folders that even their owner cannot enter."""
    import shutil

    with contextlib.suppress(OSError):
        path.unlink()
    with contextlib.suppress(RecursionError):  # A lane can nest folders about as deep as Python can recurse.
        shutil.rmtree(path, ignore_errors=True)
        if os.path.isdir(path):
            _unlock(str(path))
            for parent, folders, _ in os.walk(path):
                for name in folders:
                    _unlock(f"{parent}/{name}")
            shutil.rmtree(path, ignore_errors=True)


def remove_all_but_held(folder: Path) -> None:
    """Remove a folder, except for the held paths in it and the folders that lead to them."""
    walked = os.walk(folder)
    held = {Path(top, name) for top, *kinds in walked for names in kinds for name in names if is_held(name)}
    leading = {above for path in held for above in path.parents}
    places = [folder]
    while places:
        if (place := places.pop()) in held:
            continue
        if place in leading:
            places += place.iterdir()
        else:
            remove(place)


def _unlock(folder: str) -> None:
    with contextlib.suppress(OSError):
        if not os.path.islink(folder):
            os.chmod(folder, 0o700)
