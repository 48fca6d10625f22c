"""One MCP server as threads see it: starting it, waiting for it, calling it and ending it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import shlex
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from anvil.config.credentials import ServerLogin
from anvil.config.settings import McpServer
from anvil.core.cancel_token import CancelSource, CancelToken, Flag
from anvil.core.errors import CancelledError, ConfigError, ToolError
from anvil.core.tool import Arguments
from anvil.mcp.context import (
    Caller,
    ForgottenError,
    LoginNeededError,
    NotRunError,
    RunningCall,
    ServerContext,
    describe,
    first_cause,
)
from anvil.mcp.listing import Listing
from anvil.mcp.tool import qualified

if TYPE_CHECKING:
    from anvil.mcp.connection import Connection

logger = logging.getLogger("anvil")

PATIENCE_SECS = 20.0  # How long prompts wait for a server's first start,
RETRY_SECS = 5.0  # for a later one,
RELIST_SECS = 2.0  # and for a list that has changed.
QUICK_SECS = 1.0
AWAITED_FAILURES = 3  # After so many in a row, prompts wait only for a server that fails quickly.
NOTICE_SECS = 0.1  # How long a cancelled call waits for its notice to leave.

# ``mcp`` takes a second to import. Taking its heavy parts one by one lets a stop be heard in between.
IMPORT_STAGES = ("mcp_types", "mcp_types.methods", "httpx2", "mcp", "mcp.client.oauth")


class _Run:
    """One life of a server, from its start to its end. Prompts wait for it until ``awaited_until``."""

    def __init__(self, patience: float) -> None:
        self.began = time.monotonic()
        self.awaited_until = self.began + patience
        self.settled = Flag()  # It is up, or never will be.
        self.ended = Flag()
        self.connection: Connection | None = None
        self.was_up = False
        self.cause = "it was stopped"


class Server:
    """A server that is started again whenever it is needed and has ended.

    ``warnings`` holds, by topic, what its users should know now. Each was logged when it arose.
    """

    def __init__(self, name: str, config: McpServer, context: ServerContext) -> None:
        self.name, self.config, self.context = name, config, context
        self.safe_tools: Collection[str] = config.safe_tools
        self.listing = Listing()  # It outlives a crash, so that the model's tools do not shift.
        self.warnings: dict[str, str] = {}
        self._stop = CancelSource()
        self._lock = threading.Lock()
        self._run = _Run(PATIENCE_SECS)
        self._failures = 0
        self._next_patience = RETRY_SECS
        self._demand: dict[str, str] | None = None

    @property
    def ended(self) -> bool:
        return self._run.ended.is_set()

    def start(self) -> None:
        launch = functools.partial(self._launch, self._run)
        self._launcher = threading.Thread(target=launch, name="anvil-mcp", daemon=True)
        self._launcher.start()

    def revive(self) -> None:
        """Start again, without waiting, if the server has ended."""
        with self._lock:
            if self.ended and not self._stop.token.cancelled:
                self._run = _Run(self._next_patience)
                self.start()

    def name_of(self, tool: str, taken: Collection[str], has_namesake: bool) -> str:
        """Return the name under which a model sees one of its tools."""
        return qualified(self.name, tool, taken)

    def wait_for_listing(self, token: CancelToken) -> None:
        """Wait for its list of tools. If it had tools before it ended, its calls wait instead."""
        run = self._run
        if connection := run.connection:
            deadline = connection.unlisted_at + RELIST_SECS
            _wait(connection.listed, token, lambda: deadline)
        elif not self.listing.tools:
            is_late = not _wait(run.settled, token, lambda: run.awaited_until)
            if is_late and "start" not in self.warnings:
                self._warn("start", f"has not answered in {PATIENCE_SECS:g} s; going on without it.")
        self._save_demand()

    def call(self, tool: str, arguments: Arguments, caller: Caller) -> dict[str, Any]:
        """Make one call and return its result. It is sent again only if it is sure not to have run."""
        call = RunningCall(tool, arguments, caller, self.config.timeout_secs)
        try:
            with contextlib.suppress(NotRunError):
                return self._send(call)
            return self._send(call)
        except (CancelledError, ToolError):
            raise
        except Exception as error:
            cause = self._cause(error)
            if isinstance(error, LoginNeededError):
                self._warn("login", f"refused a call: {cause}")
            raise ToolError(f"MCP server {self.name!r} failed the call: {cause}") from None
        finally:
            call.over.cancel()
            self._save_demand()

    def stop(self) -> None:
        with self._lock:
            self._stop.cancel()

    def join(self, deadline: float) -> None:
        self._launcher.join(deadline - time.monotonic())
        self._run.ended.wait(deadline - time.monotonic())

    def _send(self, call: RunningCall) -> dict[str, Any]:
        self.revive()
        run, token = self._run, call.caller.token
        if not _wait(run.settled, token, call.deadline):
            raise self._timed_out()
        if (connection := run.connection) is None:
            if run.was_up and not self._stop.token.cancelled:  # It has ended this very moment.
                run.ended.wait()
                raise NotRunError(run.cause)
            raise ToolError(f"MCP server {self.name!r} is not running: {run.cause}")
        done = Flag()
        future = self.context.event_loop().spawn(lambda: connection.call(call), call.over.token)
        future.add_done_callback(lambda _: done.set())
        try:
            answered = _wait(done, token, call.deadline)
        finally:
            if not done.is_set():
                call.over.cancel()
                done.wait(NOTICE_SECS)
        if not answered:
            raise self._timed_out()
        if future.exception() is None:
            self.warnings.pop("login", None)
            with contextlib.suppress(CancelledError):  # The call has its result.
                self.wait_for_listing(token)
        elif connection.is_lost:
            _wait(run.ended, token, call.deadline)  # So that the very next call can start it again.
        return future.result()

    def _environment(self, token: CancelToken) -> Mapping[str, str]:
        """Return the variables that the process inherits. It is called at each start, and may block."""
        return self.context.environ

    def _timed_out(self) -> ToolError:
        what = f"MCP server {self.name!r} timed out after {self.config.timeout_secs:g} s"
        return ToolError(f"{what}. The call may have had an effect.")

    def _launch(self, run: _Run) -> None:
        """Do the slow part of starting on a thread of its own, then hand the connection to the event loop."""
        try:
            for module in IMPORT_STAGES:
                self._stop.token.raise_if_cancelled()
                importlib.import_module(module)
            from anvil.mcp.connection import Connection
            from anvil.mcp.oauth import saved_auth
            from anvil.mcp.transport import HttpTransport, StdioTransport

            run.began = time.monotonic()
            config, context = self.config, self.context
            transport = (
                StdioTransport(config, context.roots[0], self._environment(self._stop.token))
                if config.command
                else HttpTransport(config, saved_auth(config, context))
            )
            connection = Connection(self.name, transport, context.roots, context.elicitation_modes)
            self._stop.token.raise_if_cancelled()
            future = context.event_loop().spawn(lambda: self._hold(run, connection), self._stop.token)
        except Exception as error:
            self._end(run, error)
        else:
            future.add_done_callback(lambda _: self._end(run, future.exception()))

    async def _hold(self, run: _Run, connection: Connection) -> None:
        async with connection.opened():
            self._take(await connection.read_listing())
            for topic in ("start", "end", "login"):
                self.warnings.pop(topic, None)
            run.connection, run.was_up = connection, True
            run.settled.set()
            await connection.serve(self._take)

    def _take(self, listing: Listing) -> None:
        if listing != self.listing:  # Sessions notice a change by its identity.
            self.listing = listing
        faults = "; ".join(listing.faults)
        self._warn("tools", faults and f"has tools that are left out: {faults}.")
        missing = ", ".join(map(repr, sorted({*self.config.safe_tools} - {t.name for t in listing.tools})))
        self._warn("safe_tools", missing and f"has no tool {missing}. Give safe_tools its own names.")

    def _end(self, run: _Run, error: BaseException | None) -> None:
        if error and not self._stop.token.cancelled and not isinstance(error, CancelledError):
            run.cause = self._cause(error)
            if not run.connection:
                self._warn("start", f"failed to start: {run.cause}")
            elif not isinstance(error, ForgottenError):
                self._warn("end", f"has ended: {run.cause}")
        self._failures = 0 if run.connection else self._failures + 1
        is_worth_a_wait = self._failures < AWAITED_FAILURES or time.monotonic() - run.began < QUICK_SECS
        self._next_patience = RETRY_SECS if is_worth_a_wait else 0
        run.connection = None
        run.ended.set()
        run.settled.set()

    def _cause(self, error: BaseException) -> str:
        if isinstance(cause := first_cause(error), LoginNeededError):
            self._demand = cause.challenge
            return f"{describe(cause)}. Run `anvil mcp login {shlex.quote(self.name)}`."
        return describe(error)

    def _save_demand(self) -> None:
        """Tell the next login which server is meant, and what it wants. Not for the event loop."""
        demand, self._demand = self._demand, None
        if demand is None:
            return
        with contextlib.suppress(ConfigError), self.context.credentials.changing() as saved:
            for other in saved.servers.values():
                other.name = "" if other.name == self.name else other.name
            login = saved.servers.setdefault(self.config.url or "", ServerLogin())
            scopes = dict.fromkeys(f"{login.challenge.get('scope', '')} {demand.get('scope', '')}".split())
            kept = {"resource_metadata": demand.get("resource_metadata", ""), "scope": " ".join(scopes)}
            login.name, login.challenge = self.name, {key: value for key, value in kept.items() if value}

    def _warn(self, topic: str, text: str) -> None:
        """Set the warning on a topic, and log it if it is new. An empty text withdraws it."""
        if not text:
            self.warnings.pop(topic, None)
        elif (text := f"MCP server {self.name!r} {text}") != self.warnings.get(topic):
            self.warnings[topic] = text
            logger.warning("%s", text, extra={"precedes_notice": True})


def _wait(flag: Flag, token: CancelToken, deadline: Callable[[], float]) -> bool:
    """Wait for a flag, and tell whether it was set in time. The deadline may move meanwhile."""
    woken = threading.Event()
    withdrawals = [flag.when_set(woken.set), token.on_cancel(woken.set)]
    while (left := deadline() - time.monotonic()) > 0 and not woken.wait(left):
        pass
    for withdraw in withdrawals:
        withdraw()
    if not flag.is_set():
        token.raise_if_cancelled()
    return flag.is_set()
