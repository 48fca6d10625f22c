"""One connection to a server, through the ``mcp`` package's client. It lives on the event loop."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

import anyio
import mcp_types as wire
from mcp.client import Client, ClientRequestContext, IncomingMessage
from mcp.client.oauth import AuthorizationRequiredError, OAuthError, PreRegistrationRequiredError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from anvil.core.cancel_token import CancelSource, Flag
from anvil.core.elicitation import Elicitation, ElicitationMode
from anvil.core.errors import AnvilError, CancelledError, explain
from anvil.core.model import ToolSpec
from anvil.core.results import storable
from anvil.mcp.context import (
    ForgottenError,
    LoginNeededError,
    NotRunError,
    RunningCall,
    first_cause,
)
from anvil.mcp.listing import MAX_TOOLS, Listing
from anvil.mcp.transport import BadRequestError, MessageFilter, Transport
from anvil.version import VERSION

# Since the revision 2026-07-28 a question is part of a call's result, and is asked in that call's own task.
_CALL: ContextVar[RunningCall | None] = ContextVar("call", default=None)
CLIENT = wire.Implementation(name="anvil", version=VERSION)
PROBE_SECS = 1.5
START_SECS = 300  # A package may have to be downloaded first.
RELIST_SECS = 30
REST_SECS = 0.25  # Between two readings of a list that keeps changing.
RELISTEN_SECS = 2
DRAIN_SECS = 2
MAX_PAGES = 1000
MAX_INSTRUCTIONS_LENGTH = 4000
ENDLESS = f"its list does not end within {MAX_TOOLS} tools and {MAX_PAGES} pages"
LOST = "the connection was lost"
SILENT = f"it did not answer in {START_SECS} s"

# With no handler at all, Python prints the package's tracebacks on stderr. A host's handlers still get them.
QUIET = logging.NullHandler()


class RefusedError(AnvilError):
    """The server answered with a JSON-RPC error."""


class Connection:
    """Greets a server, follows its list of tools, makes calls, and puts its questions to their users."""

    def __init__(
        self, name: str, transport: Transport, roots: Sequence[Path], modes: Sequence[ElicitationMode]
    ) -> None:
        for logger in ("mcp", "client"):
            logging.getLogger(logger).addHandler(QUIET)
        self._name, self._transport, self._roots, self._modes = name, transport, roots, modes
        self.listed = Flag()  # Clear from the news of a new list, at ``unlisted_at``, until that is read.
        self.unlisted_at = 0.0
        self._calls: list[RunningCall] = []

    @property
    def is_lost(self) -> bool:
        return self._filter.ended.is_set()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Connect in whichever revision the server speaks. One task must both enter and leave this.

        The package's ``auto`` probes for the new revision first. An old server may ignore that for ever, or
        die of it, so a process is greeted in the old way first, and a URL gets only a moment to answer.
        """
        probe = [("auto", PROBE_SECS)] if self._transport.is_probed else []
        refusal: AnvilError | None = None
        for mode, patience in (*probe, ("legacy", START_SECS), ("auto", START_SECS)):
            connected = False
            try:
                with anyio.move_on_after(patience) as scope:
                    async with self._new_client(mode) as self._client:
                        scope.deadline = math.inf
                        await anyio.lowlevel.checkpoint_if_cancelled()  # The time may have just run out.
                        connected = True
                        yield
                        return
                cause = AnvilError(SILENT)
            except Exception as error:
                cause = self._translated(first_cause(error))
                if connected or isinstance(first_cause(error), OAuthError):
                    raise cause from None
            if mode == "legacy":
                refusal = cause
                if not isinstance(cause, RefusedError):
                    break
        raise refusal or cause

    async def read_listing(self) -> Listing:
        """Read the tools of every page, within the limits, and sort them."""
        self._filter.faults.clear()
        tools: dict[str, ToolSpec] = {}
        cursor, followed, count, complete = None, set[str | None](), 0, False
        with self._explained(), anyio.move_on_after(START_SECS):
            while not complete and cursor not in followed and len(followed) < MAX_PAGES and count < MAX_TOOLS:
                followed.add(cursor)
                page = await self._list_page(cursor)
                for tool in page.tools[: MAX_TOOLS - count]:
                    spec = ToolSpec(tool.name, tool.description or "", tool.input_schema)
                    tools.setdefault(tool.name, spec)
                count, cursor = count + len(page.tools), page.next_cursor
                complete = not cursor and count <= MAX_TOOLS
            faults = (*([] if complete else [ENDLESS]), *self._filter.faults)
            instructions = (self._client.instructions or "").strip()[:MAX_INSTRUCTIONS_LENGTH]
            return Listing(tuple(tools[name] for name in sorted(tools)), instructions, faults[:5])
        raise AnvilError(SILENT)

    async def serve(self, on_listing: Callable[[Listing], object]) -> NoReturn:
        """Follow the list of tools until the connection is lost, and then raise the cause."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._follow_listing, on_listing)
            tasks.start_soon(self._subscribe)
            await self._filter.ended.wait()
            tasks.cancel_scope.cancel()
        with anyio.move_on_after(DRAIN_SECS):  # Each call that was turned away must learn that it was.
            while self._calls:
                await anyio.sleep(0.01)
        raise self._loss or AnvilError(self._transport.ending or LOST)

    async def call(self, call: RunningCall) -> dict[str, Any]:
        """Make one call. Cancelling this tells the server."""
        if self.is_lost:
            raise NotRunError(self._transport.ending or LOST)
        try:  # In the transport, this failure would end the connection.
            params = {"arguments": call.arguments}
            wire.JSONRPCRequest(jsonrpc="2.0", id=0, method="tools/call", params=params).model_dump_json()
        except ValueError:
            raise AnvilError("the arguments are nested too deeply, or are not valid Unicode") from None

        async def progress(progress: float, total: float | None, message: str | None) -> None:
            count = f"{progress:.12g} of {total:.12g}" if total else f"{progress:.12g}"
            call.caller.on_progress(f"{message} ({count})" if message else count)

        _CALL.set(call)
        self._calls.append(call)
        with self._explained():
            try:
                result = await self._client.call_tool(call.tool, call.arguments, progress_callback=progress)
            except ConnectionClosedError as error:
                if isinstance(error.__cause__, BadRequestError):
                    await self._check_session()
                raise
            finally:
                self._calls.remove(call)
        return result.model_dump(by_alias=True, exclude_none=True)

    def _new_client(self, mode: str) -> Client:
        self._filter, self._changed = MessageFilter(self._transport), anyio.Event()
        self._loss: AnvilError | None = None
        modes = self._modes
        return Client(
            self._filter.opened(),
            mode=mode,
            client_info=CLIENT,
            message_handler=self._notified,
            list_roots_callback=self._list_roots,
            elicitation_callback=self._ask if modes else None,
            elicitation_capabilities=wire.ElicitationCapability.model_validate({each: {} for each in modes}),
            validate_tool_results=False,  # A server's schema could keep the event loop busy without end.
            cache=None,
        )

    async def _list_roots(self, context: ClientRequestContext) -> wire.ListRootsResult:
        roots = [{"uri": root.as_uri(), "name": storable(root.name)} for root in self._roots]
        return wire.ListRootsResult.model_validate({"roots": roots})

    async def _ask(
        self, context: ClientRequestContext, params: wire.ElicitRequestParams
    ) -> wire.ElicitResult | wire.ErrorData:
        call = _CALL.get() or self._only_candidate()
        if call is None or (handler := call.caller.on_elicitation) is None:
            return wire.ErrorData(code=wire.INVALID_REQUEST, message="Anvil cannot tell which user to ask.")
        if isinstance(params, wire.ElicitRequestURLParams):
            if not params.url.lower().startswith(("http://", "https://")):
                return wire.ErrorData(code=wire.INVALID_PARAMS, message="The URL must be that of a web page.")
            question = Elicitation(self._name, params.message, url=params.url)
        else:
            question = Elicitation(self._name, params.message, params.requested_schema)
        asked = CancelSource(call.over.token)
        call.open_questions += 1
        try:
            values = await anyio.to_thread.run_sync(handler, question, asked.token, abandon_on_cancel=True)
        except CancelledError:
            return wire.ElicitResult(action="cancel")
        finally:
            call.restart_clock()
            call.open_questions -= 1
            asked.cancel()
        if values is None:
            return wire.ElicitResult(action="decline")
        return wire.ElicitResult(action="accept", content=None if question.url else dict(values))

    def _only_candidate(self) -> RunningCall | None:
        """Guess the call of a question that names none. One session's question must never reach another."""
        calls = [call for call in self._calls if not call.open_questions] or self._calls
        return calls[-1] if len({id(call.caller.session) for call in calls}) == 1 else None

    async def _list_page(self, cursor: str | None) -> wire.ListToolsResult:
        try:
            return await self._client.list_tools(cursor=cursor)
        except MCPError as error:
            # It is asked even so, because some servers have tools and forget to declare them.
            if error.code == wire.METHOD_NOT_FOUND and self._client.server_capabilities.tools is None:
                return wire.ListToolsResult(tools=[])
            raise

    async def _notified(self, message: IncomingMessage) -> None:
        if isinstance(message, wire.ToolListChangedNotification):
            self._unlist()
            self._changed.set()

    def _unlist(self) -> None:
        if self.listed.is_set():
            self.unlisted_at = time.monotonic()
            self.listed.clear()

    async def _follow_listing(self, on_listing: Callable[[Listing], object]) -> None:
        while True:
            self.listed.set()
            if self._changed.is_set():
                self._unlist()
                await anyio.sleep(REST_SECS)
            await self._changed.wait()
            self._changed = anyio.Event()
            with contextlib.suppress(AnvilError), anyio.move_on_after(RELIST_SECS):  # The last list stands.
                on_listing(await self.read_listing())

    async def _subscribe(self) -> None:
        """Listen for news of the list, which in the new revision comes only to a client that does."""
        tools, revision = self._client.server_capabilities.tools, self._client.protocol_version
        if revision not in MODERN_PROTOCOL_VERSIONS or not (tools and tools.list_changed):
            return
        missed = False
        while True:
            try:
                async with self._client.listen(tools_list_changed=True) as events:
                    if missed:
                        self._changed.set()
                    async for _ in events:
                        pass  # Each reaches ``_notified`` too.
            except Exception as error:
                if isinstance(self._translated(error), RefusedError):
                    return
            missed = True
            await anyio.sleep(RELISTEN_SECS)

    async def _check_session(self) -> None:
        """Raise if even a ping is refused. Many servers answer 400, not 404, for a forgotten session."""
        try:
            await self._client.session.send_ping()
        except MCPError as error:
            if isinstance(error.__cause__, BadRequestError) or isinstance(error, SessionNotFoundError):
                raise SessionNotFoundError(error.code, error.message) from None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = self._translated(first_cause(error))
            if isinstance(cause, ForgottenError):
                self._loss = cause
                self._filter.ended.set()
            raise cause from None

    def _translated(self, error: BaseException) -> AnvilError:
        match error:
            case AnvilError():
                return error
            case SessionNotFoundError():
                return ForgottenError("it no longer knows this connection")
            case ConnectionClosedError(__cause__=cause):
                return AnvilError(self._transport.ending or (explain(cause) if cause else error.message))
            case MCPError(code=wire.URL_ELICITATION_REQUIRED, data={"elicitations": [{"url": str(url)}, *_]}):
                return RefusedError(f"{error.message} The user must first open {url}")
            case MCPError():
                return RefusedError(error.message)
            case OAuthError():
                return explain_oauth(error)
            case ValidationError():
                fault = error.errors()[0]
                where = ".".join(map(str, fault["loc"]))
                return AnvilError(f"its answer is malformed: {where}: {fault['msg']}")
        return AnvilError(explain(error))


def explain_oauth(error: OAuthError) -> AnvilError:
    match error:
        case AuthorizationRequiredError(challenge=challenge):
            needs = "it needs a login (HTTP 401 Unauthorized)"
            if challenge and challenge.insufficient_scope:
                needs = f"it needs a login that grants {' '.join(challenge.scopes) or 'more'}"
            return LoginNeededError(needs, challenge.params if challenge else {})
        case PreRegistrationRequiredError(issuer=issuer):
            advice = "Set oauth.client_id and oauth.issuer."
            return AnvilError(f"{issuer} registers no clients by itself. {advice}")
    detail = error.__cause__ if isinstance(error.__cause__, AnvilError) else error.description
    return AnvilError(f"{error}: {detail}" if detail else str(error))
