"""Deletes folders that commands have worked in, and makes folders that last for one short job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from anvil.core.errors import DESCRIPTORS, ToolError, shortage
from anvil.core.held import is_held


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def remove(path: Path) -> None:
    """Delete a file or a tree, even with folders that a command or an overlay has closed to their owner."""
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


@contextlib.contextmanager
def scratch_folder(fill: Callable[[Path], object], spare: Path | None = None) -> Iterator[Path]:
    """Yield a folder that ``fill`` has filled: a temporary one or, if that fails, one in ``spare``."""
    with contextlib.ExitStack() as cleanup:
        try:
            try:
                folder = _filled(Path(os.environ.get("TMPDIR") or "/tmp"), fill, cleanup)
            except OSError:
                if spare is None:
                    raise
                spare.mkdir(0o700, parents=True, exist_ok=True)
                folder = _filled(spare, fill, cleanup)
        except OSError as error:
            raise ToolError(f"No scratch files could be written: {error.strerror}.") from None
        yield folder


def _filled(parent: Path, fill: Callable[[Path], object], cleanup: contextlib.ExitStack) -> Path:
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix="anvil-scratch-", dir=parent)).absolute()
    cleanup.callback(_remove, folder)
    fill(folder)
    return folder


def _remove(folder: Path) -> None:
    """Remove a scratch folder, waiting if need be for the descriptor that this takes."""
    import shutil

    for _ in range(100):
        try:
            return shutil.rmtree(folder)
        except OSError as error:
            if shortage(error) != DESCRIPTORS:
                break
        time.sleep(0.01)
    return None
