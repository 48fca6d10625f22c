"""Starts and signals child processes. Every child of Anvil, short or lasting, is one of these."""

from __future__ import annotations

import contextlib
import os
import signal
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

GRACE_SECS = 0.4  # From TERM to KILL.
DYING_SECS = 1.0  # The longest wait after KILL. A process holds its locks and ports while it dies.

_started: weakref.WeakValueDictionary[int, ProcessGroup] = weakref.WeakValueDictionary()


class Leader(Protocol):
    """The first process of a group, as ``Popen`` shows one."""

    @property
    def stdin(self) -> IO[bytes] | None: ...

    @property
    def stdout(self) -> IO[bytes] | None: ...

    @property
    def stderr(self) -> IO[bytes] | None: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...


class Group(Protocol):
    """A program and all that it starts: a ``ProcessGroup``, or a job in a sandbox."""

    @property
    def leader(self) -> Leader: ...

    def alive(self) -> bool: ...

    def running(self) -> bool: ...

    def signal(self, number: int) -> bool: ...

    def close_pipes(self) -> None: ...


class Starter(Protocol):
    """Starts a program. Raises ``OSError`` or ``ValueError``."""

    def __call__(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], *, has_input: bool, merge_stderr: bool
    ) -> Group: ...


class ProcessGroup:
    """A program in a session of its own, with all that it starts there. Its output goes to pipes."""

    def __init__(
        self,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        *,
        has_input: bool,
        merge_stderr: bool = False,
        stdin: int | None = None,
    ) -> None:
        """``stdin`` is a descriptor, in place of a pipe. Raises ``OSError`` or ``ValueError``."""
        from subprocess import DEVNULL, PIPE, STDOUT, Popen

        self.leader = Popen(
            argv,
            bufsize=0,
            cwd=cwd,
            env=env,
            stdin=PIPE if has_input else DEVNULL if stdin is None else stdin,
            stdout=PIPE,
            stderr=STDOUT if merge_stderr else PIPE,
            start_new_session=True,  # With no terminal, a password prompt fails instead of waiting.
        )
        self._groups = {self.leader.pid}  # Those last seen. A program such as ``timeout`` starts its own.
        _started[self.leader.pid] = self

    def alive(self) -> bool:
        """Whether any of its processes is left. Once none is, its id may be reused, so "no" is final."""
        self.leader.poll()
        if self._groups and not _signal(self._groups, 0):  # Only now is a scan of all processes needed.
            self._groups = _running_groups(self.leader.pid)
            if not _signal(self._groups, 0):
                self._groups = set()
        return bool(self._groups)

    def running(self) -> bool:
        """As ``alive``, but zombies do not count, which in a container may stay for ever."""
        return self.alive() and bool(_running_groups(self.leader.pid))

    def signal(self, number: int) -> bool:
        """Signal all that is left. Returns whether there was anything."""
        return self.alive() and _signal({self.leader.pid, *_running_groups(self.leader.pid)}, number)

    def close_pipes(self) -> None:
        for pipe in filter(None, (self.leader.stdin, self.leader.stdout, self.leader.stderr)):
            pipe.close()


def drain_elsewhere(pipe: int) -> None:
    """Give a pipe a reader that outlives us. With none, a process dies of the next line that it prints."""
    silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    os.set_blocking(pipe, True)
    os.posix_spawnp("cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, pipe, 0), *silenced], setsid=True)


def disown(group: Group) -> None:
    """From now on, ``kill_all`` spares it."""
    if isinstance(group, ProcessGroup):
        _started.pop(group.leader.pid, None)


def kill_all() -> None:
    """For a process that is about to exit without waiting: leave no child behind."""
    for reference in _started.valuerefs():
        if group := reference():
            group.signal(signal.SIGKILL)


def _signal(groups: set[int], number: int) -> bool:
    reached = False
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies.
            os.killpg(group, number)
            reached = True
    return reached


def _running_groups(leader: int) -> set[int]:
    """The groups of a session that hold more than zombies. A process with a thread left is no zombie."""
    if not os.path.exists("/proc/self/stat"):
        return {leader}
    try:
        names = os.listdir("/proc")
    except OSError:  # No descriptor is left, which must not keep a child from being ended.
        return {leader}
    groups = set()
    for pid in filter(str.isdigit, names):
        with contextlib.suppress(OSError, IndexError):  # It may end while we look.
            if os.getsid(int(pid)) == leader:
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                state, group, threads = fields[0], fields[2], fields[17]
                if state != b"Z" or int(threads) > 1:
                    groups.add(int(group))
    return groups
