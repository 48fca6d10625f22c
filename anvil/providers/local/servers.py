"""Starts a server for each embedded model when it is first needed, and shares it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from anvil.config.app_dirs import AppDirs
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import ConfigError
from anvil.event_loop import EventLoopThread
from anvil.processes.async_child import AsyncChild
from anvil.providers.local import Failed, LocalEndpoint, Message, Progress, installed

logger = logging.getLogger("anvil")

CLOSE_SECS = 2
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
# llama.cpp's threads meet hundreds of times for each token. By default, one that is early spins for
# milliseconds, and on a busy machine that takes the core from the very thread that it waits for.
SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}

Report = Callable[[str], object]


class LocalServers:
    """The embedded servers of one runtime."""

    def __init__(
        self, dirs: AppDirs, environ: Mapping[str, str], event_loop: EventLoopThread, window: int | None
    ) -> None:
        # -P keeps the working directory off the path, so that no module in a workspace can shadow ours.
        self.command = [sys.executable, "-P", "-m", "anvil.providers.local.child"]
        self.command += [str(dirs.cache / "models"), str(window or 0)]
        self.environ = {**SHORT_SPIN, **environ, **QUIET}
        self.event_loop = event_loop
        self.closing = CancelSource()
        self._servers: dict[str, _Server] = {}

    async def endpoint(self, name: str, report: Report) -> LocalEndpoint:
        """Where the model is served, once it has been downloaded and started. Runs on the event loop."""
        server = self._servers.get(name)
        if server is None or server.over:
            if not installed():
                raise ConfigError(
                    "The embedded model needs the 'local' extra. "
                    "In Anvil's checkout, run: pip install '.[local]'"
                )
            server = self._servers[name] = _Server(name, self)
        return await server.ready(report)

    def close(self) -> None:
        self.closing.cancel()
        concurrent.futures.wait([server.ended for server in list(self._servers.values())], CLOSE_SECS)


class _Server:
    """One child, and the requests that wait for it. Its task is its own, so it outlives any one of them."""

    def __init__(self, name: str, owner: LocalServers) -> None:
        self._name = name
        self._endpoint: LocalEndpoint | None = None
        self._failure = ""
        self._waiters: list[Report] = []
        self._settled = asyncio.Event()
        self._stop = CancelSource(owner.closing.token)
        run = functools.partial(self._run, [*owner.command, name], owner.environ)
        self.ended = owner.event_loop.spawn(run, self._stop.token)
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
            child = AsyncChild(command, Path.cwd(), environ)
        except (OSError, ValueError) as error:
            return f"Cannot start the local model {self._name!r}: {error}"
        async with child.running():  # The end of its input lets it remove a partial download.
            pending = b""
            async for chunk in child.output():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    self._receive(msgspec.json.decode(line, type=Message))
            cause = self._failure or self._cause_of_exit(*await child.last_words())
        if self._endpoint is not None:
            logger.warning("%s", cause)
        return cause

    def _receive(self, message: Message) -> None:
        match message:
            case Progress(text=text):
                if self._waiters:  # Telling every lane would show each line six times.
                    self._waiters[0](text)
            case Failed(cause=cause):
                self._failure = cause
            case LocalEndpoint():
                self._endpoint = message
                self._settled.set()

    def _cause_of_exit(self, code: int | None, log: str) -> str:
        if code is None:
            ending = "closed its output"
        else:
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        log = " ".join(log.split()) or "(empty)"
        return f"The server of the local model {self._name!r} {ending}. Its log ends: {log}"
