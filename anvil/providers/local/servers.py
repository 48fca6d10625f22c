"""Starts a server for each embedded model when it is first needed, and shares it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Mapping, Sequence

import anyio
import msgspec

from actors.cancel import CancelSource, CancelToken
from anvil.errors import ConfigError
from anvil.places import Places
from anvil.portal import Portal
from anvil.providers.local.messages import Failed, LocalEndpoint, Message, Progress
from anvil.providers.local.names import installed

__all__ = ["LocalEndpoint", "LocalServers"]

logger = logging.getLogger("anvil")

GRACE_SECS = 0.5
LOG_TAIL_BYTES = 1000
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

Report = Callable[[str], None]


class LocalServers:
    """One for each runtime."""

    def __init__(
        self, places: Places, environ: Mapping[str, str], portal: Portal, context_window: int | None
    ) -> None:
        # -P keeps the working directory off the path, so that no module in a workspace can shadow ours.
        self._command = [sys.executable, "-P", "-m", "anvil.providers.local.child"]
        self._command += [str(places.cache / "models"), str(context_window or 0)]
        self._environ = {**environ, **QUIET}
        self._portal = portal
        self._closing = CancelSource()
        self._servers: dict[str, _Server] = {}

    async def endpoint(self, name: str, report: Report) -> LocalEndpoint:
        """Where the model is served, once it has been downloaded and started. Runs on the portal."""
        server = self._servers.get(name)
        if server is None or server.over:
            if not installed():
                raise ConfigError(
                    "The embedded model needs the 'local' extra. "
                    "In Anvil's checkout, run: pip install '.[local]'"
                )
            server = _Server(name, self._command, self._environ, self._portal, self._closing.token)
            self._servers[name] = server
        return await server.ready(report)

    def close(self) -> None:
        self._closing.cancel()
        concurrent.futures.wait([server.ended for server in list(self._servers.values())], 4 * GRACE_SECS)


class _Server:
    """One child, and the requests that wait for it. Its task is its own, so it outlives any one of them."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environ: Mapping[str, str],
        portal: Portal,
        closing: CancelToken,
    ) -> None:
        self._name = name
        self._endpoint: LocalEndpoint | None = None
        self._failure = ""
        self._log = b""
        self._waiters: list[Report] = []
        self._settled = asyncio.Event()
        self._stop = CancelSource(closing)
        self.ended = portal.spawn(lambda: self._run([*command, name], environ), self._stop.token)
        self.ended.add_done_callback(lambda _: self._settled.set())

    @property
    def over(self) -> bool:
        return self.ended.done() or self._stop.token.cancelled

    async def ready(self, report: Report) -> LocalEndpoint:
        self._waiters.append(report)
        try:
            await self._settled.wait()
        finally:
            self._waiters.remove(report)
            if not self._waiters and not self._settled.is_set():
                self._stop.cancel()
        if self._endpoint is None:
            raise ConfigError(self.ended.result())
        return self._endpoint

    async def _run(self, command: Sequence[str], environ: Mapping[str, str]) -> str:
        """Follow the child until it ends, and return why it did."""
        try:
            with anyio.CancelScope(shield=True):
                child = await asyncio.create_subprocess_exec(
                    *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environ, start_new_session=True
                )
        except (OSError, ValueError) as error:
            return f"Cannot start the local model {self._name!r}: {error}"
        try:
            async with anyio.create_task_group() as readers:
                readers.start_soon(self._read_messages, child)
                readers.start_soon(self._read_log, child)
            code = await child.wait()
        finally:
            with anyio.CancelScope(shield=True):
                await _end(child)
        cause = self._failure or self._obituary(code)
        if self._endpoint is not None:
            logger.warning("%s", cause)
        return cause

    async def _read_messages(self, child: Process) -> None:
        assert child.stdout
        async for line in child.stdout:
            match msgspec.json.decode(line, type=Message):
                case Progress(text=text):
                    if self._waiters:  # Telling every lane would show each line six times.
                        self._waiters[0](text)
                case Failed(cause=cause):
                    self._failure = cause
                case LocalEndpoint() as endpoint:
                    self._endpoint = endpoint
                    self._settled.set()

    async def _read_log(self, child: Process) -> None:
        assert child.stderr
        while chunk := await child.stderr.read(65536):
            self._log = (self._log + chunk)[-LOG_TAIL_BYTES:]

    def _obituary(self, code: int) -> str:
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        log = " ".join(self._log.decode(errors="replace").split())
        return f"The server of the local model {self._name!r} {ending}. Its log ends: {log or '(empty)'}"


async def _end(child: Process) -> None:
    """Closing its stdin lets the child remove a partial download, but it cannot notice that while loading."""
    assert child.stdin
    child.stdin.close()
    with anyio.move_on_after(GRACE_SECS):
        await child.wait()
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    await child.communicate()
