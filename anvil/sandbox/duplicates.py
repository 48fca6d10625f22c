"""Throws a private copy's writes away where there are no overlays, by giving a command a second copy."""

from __future__ import annotations

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.processes.runner import ProcessRunner
from anvil.sandbox.bubblewrap import Bubblewrap, Container
from anvil.sandbox.job import Job
from anvil.sandbox.mounts import Mount, discarding
from anvil.workspace.removal import remove

TIMEOUT_SECS = 600


@contextlib.contextmanager
def duplicated(
    view: Sequence[Mount], bwrap: Bubblewrap, beside: Path, runner: ProcessRunner, token: CancelToken
) -> Iterator[list[Mount]]:
    """Yield a view whose writable folders are duplicates. Raises ``ToolError`` and ``CancelledError``.

    They are copied inside a sandbox, since a lane's process could swap a folder for a symlink meanwhile.
    """
    try:
        folder = Path(tempfile.mkdtemp(prefix="duplicates-", dir=beside.parent))
    except OSError as error:
        raise ToolError(f"The lane's files could not be copied for this command: {error.strerror}.") from None
    try:
        written = {mount: str(number) for number, mount in enumerate(view) if mount.kind == "write"}
        sources = [Mount("read", Path("/run/from", name), mount.sources) for mount, name in written.items()]
        mounts = [*discarding(view, False), *sources, Mount("write", Path("/run/to"), (folder,))]
        cp = shutil.which("cp", path="/usr/bin:/bin") or shutil.which("cp") or "cp"
        with contextlib.closing(Container(bwrap, mounts, token)) as container:
            done = runner.run(
                [cp, "-a", *(str(mount.path) for mount in sources), "/run/to"],
                cwd=Path("/"),
                token=token,
                timeout=TIMEOUT_SECS,
                env={},
                start=functools.partial(Job, container.control),
            )
        if done.code != 0:
            raise ToolError(f"The lane's files could not be copied for this command: {done.last_error_line}")
        yield [Mount("write", m.path, (folder / written[m],)) if m in written else m for m in view]
    finally:
        remove(folder)
