"""A program that runs in a sandbox, as Anvil follows it. ``spawner.py`` is the other end."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

START_SECS = 30


class Job:
    """Implements ``Group``, and is its own ``leader``. One thread uses it at a time."""

    def __init__(
        self,
        control: socket.socket,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        *,
        has_input: bool,
        merge_stderr: bool = False,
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

            def pipe(our_end: int) -> tuple[IO[bytes], int]:
                ends = os.pipe()
                theirs.callback(os.close, ends[1 - our_end])
                return ours.enter_context(os.fdopen(ends[our_end], "rw"[our_end] + "b", 0)), ends[1 - our_end]

            self._channel, far_end = socket.socketpair()
            ours.enter_context(self._channel)
            theirs.enter_context(far_end)
            self.stdin, stdin = (
                pipe(1) if has_input else (None, theirs.enter_context(open(os.devnull)).fileno())
            )
            self.stdout, stdout = pipe(0)
            self.stderr, stderr = (None, stdout) if merge_stderr else pipe(0)
            self._channel.settimeout(START_SECS)
            socket.send_fds(control, [b"%d" % len(request)], [far_end.fileno(), stdin, stdout, stderr])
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
        """This also kills whatever is left."""
        self._is_over = True
        self._cleanup.close()

    def _listen(self, seconds: float) -> None:
        ready = select.poll()
        while not self._is_over:
            ready.register(self._channel, select.POLLIN)
            if not ready.poll(seconds * 1000):
                break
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
