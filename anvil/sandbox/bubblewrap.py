"""Starts and ends one sandbox with bubblewrap, and says why if it cannot."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, printable_line
from anvil.core.values import Value
from anvil.processes.child import ProcessGroup
from anvil.sandbox.job import START_SECS
from anvil.sandbox.mounts import Mount, arguments, without_overlay

LANDLOCK_FOR_SOCKETS = 9  # The first version of Landlock that tells the sandbox's Unix sockets from others.
STOP_SECS = 5

# Not --die-with-parent, which fires when the thread that started it ends. The spawner does that job.
_ISOLATION = """
    --unshare-user --unshare-pid --unshare-net --unshare-ipc --unshare-uts --unshare-cgroup-try
    --cap-drop ALL --new-session --as-pid-1 --chdir /
"""
_INSTALL = "Install bubblewrap 0.6 or later from your system's packages, or from conda-forge."
_DOCKER = (
    "In Docker, run the container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined."
)
_REMEDIES = {
    "Unknown option": _INSTALL,
    "RTM_NEWADDR|uid map": "On Ubuntu 24.04, AppArmor blocks it. Run: sudo apt install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict",
    "namespace": "Allow user namespaces: see the sysctls user.max_user_namespaces and "
    f"kernel.unprivileged_userns_clone. {_DOCKER}",
    "mount proc|make / slave|pivot_root": _DOCKER,
    "overlay": "Overlays need Linux 5.11 or later, and Anvil's cache folder on a local file system such as "
    "ext4. XDG_CACHE_HOME moves that folder.",
}


class Bubblewrap(Value, frozen=True):
    """One ``bwrap``, and what it can do here. Overlays came with 0.11, and ``--disable-userns`` with 0.8."""

    path: str
    has_overlays: bool = True
    disables_userns: bool = True


_probed: dict[str, Bubblewrap] = {}


def probed(path: str, folder: Path) -> Bubblewrap:
    """Start bare sandboxes, each asking for less, until one starts. Raises ``ToolError`` if none does."""
    choices = [Bubblewrap(path), Bubblewrap(path, False), Bubblewrap(path, False, False)]
    while path not in _probed:
        try:
            Container(choices[0], [Mount("overlay", folder, (folder,))], CancelToken()).close()
            _probed[path] = choices[0]
        except ToolError as error:
            choices.pop(0)
            if not choices or not re.search("overlay|disable-userns", str(error)):
                raise
    return _probed[path]


def cannot_start(cause: str, remedy: str = "") -> ToolError:
    known = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause))
    remedy = remedy or next(known, "Mend that, or run without --sandbox.")
    return ToolError(f"The sandbox cannot start: {printable_line(cause).removesuffix('.')}. {remedy}")


def find_bwrap(environ: Mapping[str, str], writable: Sequence[Path]) -> str:
    """On ``PATH``, but never where a command could have put it."""
    if not sys.platform.startswith("linux"):
        raise cannot_start("it needs Linux", "Run without --sandbox, or in a Linux virtual machine.")
    for folder in filter(os.path.isabs, os.get_exec_path(environ)):
        if found := shutil.which("bwrap", path=folder):
            real = Path(found).resolve()
            if not any(place.is_relative_to(top) for top in writable for place in (Path(found), real)):
                return str(real)
    raise cannot_start("bwrap is not on PATH, outside the folders that commands can write", _INSTALL)


class Container:
    """One running sandbox. Jobs are sent to ``control``, and all ends when that closes."""

    def __init__(self, bwrap: Bubblewrap, mounts: Sequence[Mount], token: CancelToken) -> None:
        """Raises ``ToolError`` or ``CancelledError``."""
        self.on_close = contextlib.ExitStack()
        spawner = [os.path.realpath(sys.executable), "-I", "-S", "-c", _source("spawner.py")]
        spawner += [str(LANDLOCK_FOR_SOCKETS), str(bwrap.disables_userns), _source("connector.py")]
        isolation = [*_ISOLATION.split(), *["--disable-userns"] * bwrap.disables_userns]
        mounts = mounts if bwrap.has_overlays else list(map(without_overlay, mounts))
        argv = [bwrap.path, *isolation, *arguments(mounts), "--", *spawner]
        with contextlib.ExitStack() as undo:
            try:
                self.control, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                undo.enter_context(self.control)
                with far_end:
                    self._bwrap = ProcessGroup(
                        argv, Path("/"), {}, has_input=False, merge_stderr=True, stdin=far_end.fileno()
                    )
            except OSError as error:
                raise cannot_start(str(error)) from None
            undo.callback(self.close)
            if not self._hears(START_SECS, token):
                raise cannot_start(f"bwrap did not answer within {START_SECS} s")
            if not self.control.recv(16):
                assert self._bwrap.leader.stdout
                complaint = self._bwrap.leader.stdout.read(4000).decode(errors="replace")
                raise cannot_start(complaint.strip() or "bwrap ended, and gave no reason")
            self._bwrap.close_pipes()
            undo.pop_all()

    @property
    def has_ended(self) -> bool:
        return self._hears(0)

    def new_socket(self, family: int) -> socket.socket:
        """Return a TCP socket that belongs to the sandbox's network. Raises ``OSError``."""
        if not (fds := self._request(b"%d" % family)[1]):
            raise OSError("the sandbox gave no socket")
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])

    def listening(self) -> set[int]:
        """Return the TCP ports on which something listens in the sandbox. Raises ``OSError``."""
        return set(map(int, self._request(b"ports")[0].split()))

    def _request(self, what: bytes) -> tuple[bytes, list[int]]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                socket.send_fds(self.control, [what], [theirs.fileno()])
            ours.settimeout(STOP_SECS)
            return socket.recv_fds(ours, 1 << 16, 1)[:2]

    def stop(self) -> None:
        """Once this returns, no command runs in it. May be called twice."""
        self.on_close.close()
        with contextlib.suppress(OSError, ValueError):
            self.control.send(b"stop", socket.MSG_NOSIGNAL)
            if not self._hears(STOP_SECS):
                self._bwrap.signal(signal.SIGKILL)

    def close(self) -> None:
        """Also waits for it to be unmounted, which for an overlay on the disk can be slow."""
        self.stop()
        with contextlib.suppress(OSError):  # Closing alone would not do, had the host forked meanwhile.
            self.control.shutdown(socket.SHUT_RDWR)
        self.control.close()
        self._bwrap.leader.wait()
        self._bwrap.close_pipes()

    def _hears(self, seconds: float, token: CancelToken | None = None) -> bool:
        """Whether the spawner has spoken, or hung up."""
        ready, deadline = select.poll(), time.monotonic() + seconds
        ready.register(self.control, select.POLLIN)
        while not ready.poll(min(seconds * 1000, 50)):
            if token:
                token.raise_if_cancelled()
            if time.monotonic() >= deadline:
                return False
        return True


@functools.cache
def _source(name: str) -> str:
    """Read once, since a command may be able to write Anvil's own source."""
    return resources.files(__package__).joinpath(name).read_text()
