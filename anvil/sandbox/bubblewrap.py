"""Starts and ends one sandbox with bubblewrap, and the jobs in it. ``spawner.py`` is the other end."""

from __future__ import annotations

import contextlib
import functools
import marshal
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
from typing import IO

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, printable_line
from anvil.core.values import Value
from anvil.processes.child import ProcessGroup
from anvil.sandbox.mounts import Mount, arguments, in_place, is_in

LANDLOCK_FOR_SOCKETS = 9  # The first version of Landlock that tells the sandbox's Unix sockets from others.
START_SECS = 30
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
            Container(choices[0], [in_place("overlay", folder)], CancelToken()).close()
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
    """Find ``bwrap`` on ``PATH``, but never where a command could have put it."""
    if not sys.platform.startswith("linux"):
        raise cannot_start("it needs Linux", "Run without --sandbox, or in a Linux virtual machine.")
    for folder in filter(os.path.isabs, os.get_exec_path(environ)):
        if found := shutil.which("bwrap", path=folder):
            real = Path(found).resolve()
            if not (is_in(Path(found), writable) or is_in(real, writable)):
                return str(real)
    raise cannot_start("bwrap is not on PATH, outside the folders that commands can write", _INSTALL)


class Container:
    """One running sandbox. Jobs are sent to ``control``, and all ends when that closes."""

    def __init__(self, bwrap: Bubblewrap, mounts: Sequence[Mount], token: CancelToken) -> None:
        """Raises ``ToolError`` or ``CancelledError``."""
        spawner = [os.path.realpath(sys.executable), "-I", "-S", "-c", _source("spawner.py")]
        spawner += [str(LANDLOCK_FOR_SOCKETS), str(bwrap.disables_userns), _source("connector.py")]
        isolation = _ISOLATION.split() + (["--disable-userns"] if bwrap.disables_userns else [])
        argv = [bwrap.path, *isolation, *arguments(mounts, bwrap.has_overlays), "--", *spawner]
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
            deadline = time.monotonic() + START_SECS
            while not _hears(self.control, 0.05):
                token.raise_if_cancelled()
                if time.monotonic() >= deadline:
                    raise cannot_start(f"bwrap did not answer within {START_SECS} s")
            if not self.control.recv(16):
                assert self._bwrap.leader.stdout
                complaint = self._bwrap.leader.stdout.read(4000).decode(errors="replace")
                raise cannot_start(complaint.strip() or "bwrap ended, and gave no reason")
            self._bwrap.close_pipes()
            undo.pop_all()

    @property
    def has_ended(self) -> bool:
        return _hears(self.control, 0)

    def stop(self) -> None:
        """Once this returns, no command runs in it. May be called twice."""
        with contextlib.suppress(OSError, ValueError):
            self.control.send(b"stop", socket.MSG_NOSIGNAL)
            if not _hears(self.control, STOP_SECS):
                self._bwrap.signal(signal.SIGKILL)

    def close(self) -> None:
        """Stop it and wait for it to be unmounted, which for an overlay on the disk can be slow."""
        self.stop()
        with contextlib.suppress(OSError):  # Closing alone would not do, had the host forked meanwhile.
            self.control.shutdown(socket.SHUT_RDWR)
        self.control.close()
        self._bwrap.leader.wait()
        self._bwrap.close_pipes()


class Job:
    """A program in a sandbox, for one thread at a time. It is a ``Group``, and its own ``leader``."""

    def __init__(
        self,
        control: socket.socket,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        *,
        has_input: bool,
        merge_stderr: bool,
    ) -> None:
        """Raises ``OSError``."""
        self.leader = self
        self.stdin: IO[bytes] | None
        self.stderr: IO[bytes] | None
        self._code: int | None = None
        self.has_company = True  # Whether any process was left in the sandbox when it exited.
        self._is_over = False
        self._heard = b""
        request = marshal.dumps((list(argv), str(cwd), dict(env)))
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._channel, far_end = socket.socketpair()
            ours.enter_context(self._channel)
            theirs.enter_context(far_end)
            nothing = theirs.enter_context(open(os.devnull, "rb"))
            stdin, self.stdin = _pipe(theirs, ours) if has_input else (nothing, None)
            self.stdout, stdout = _pipe(ours, theirs)
            self.stderr, stderr = (None, stdout) if merge_stderr else _pipe(ours, theirs)
            self._channel.settimeout(START_SECS)
            ends = [far_end.fileno(), stdin.fileno(), stdout.fileno(), stderr.fileno()]
            socket.send_fds(control, [b"%d" % len(request)], ends)
            theirs.close()
            self._channel.sendall(request)
            while b"\n" not in self._heard:
                self._heard += self._channel.recv(4096) or b"the sandbox has ended\n"
            answer, _, self._heard = self._heard.partition(b"\n")
            if answer != b"started":
                raise OSError(answer.decode(errors="replace"))
            self._cleanup = ours.pop_all()

    def poll(self) -> int | None:
        self._listen(0)
        return self._code

    def wait(self) -> int | None:
        while self._code is None:
            self._listen(1)
        return self._code

    def alive(self) -> bool:
        self._listen(0)
        return not self._is_over

    running = alive  # The spawner reaps every process, so there are no zombies.

    def signal(self, number: int) -> bool:
        if self.alive():
            with contextlib.suppress(OSError):
                self._channel.send(bytes([number]))
        return not self._is_over

    def close_pipes(self) -> None:
        """Close the pipes, which also kills whatever is left."""
        self._is_over = True
        self._cleanup.close()

    def _listen(self, seconds: float) -> None:
        while not self._is_over and _hears(self._channel, seconds):
            try:
                more = self._channel.recv(4096)
            except ConnectionError:  # It ended with a signal unread.
                more = b""
            self._heard, self._is_over, seconds = self._heard + more, not more, 0
        if self._heard.endswith(b"\n"):
            self._code, others, anywhere = map(int, self._heard.split())
            self.has_company = bool(anywhere)
            self._heard, self._is_over = b"", self._is_over or not others
        if self._is_over and self._code is None:  # The whole sandbox was ended.
            self._code = -signal.SIGKILL


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    """Return the two ends of a new pipe, each of which its stack closes."""
    out, into = os.pipe()
    return reader.enter_context(os.fdopen(out, "rb", 0)), writer.enter_context(os.fdopen(into, "wb", 0))


def _hears(channel: socket.socket, seconds: float) -> bool:
    """Tell whether the spawner speaks, or hangs up, within this time."""
    ready = select.poll()
    ready.register(channel, select.POLLIN)
    return bool(ready.poll(seconds * 1000))


@functools.cache
def _source(name: str) -> str:
    """Read a script only once, since a command may be able to write Anvil's own source."""
    return resources.files(__package__).joinpath(name).read_text()
