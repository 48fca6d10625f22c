"""ACP's methods.

The thread that reads requests must always be free to read a cancel. So it serves only the quick ones.
Whatever touches the disk or waits for a session goes to another thread, and later requests for that session
queue behind it.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

import anvil
from anvil.acp import requests, rpc
from anvil.acp.channel import Channel
from anvil.acp.rpc import Connection, Id, Json, KeyedExecutor, Request, without_nulls
from anvil.core.errors import shortage

if TYPE_CHECKING:
    from anvil.logins import Logins

P = TypeVar("P", bound=requests.Params)

logger = logging.getLogger("anvil")

ANNOUNCE_DELAY = 0.1  # Zed drops updates that arrive with the response to session/new.
PAGE_SIZE = 1000
LOGIN = "login"  # The id of the one authentication method.

_ENDINGS = ("session/close", "session/delete")
_OPENINGS = ("session/new", "session/load", "session/resume", "session/fork")
_SLOW = ("authenticate", "auth/status", "logout", "session/list", "session/set_title", *_OPENINGS, *_ENDINGS)
_LATER = object()  # In place of a result: the response is sent from elsewhere.
_CLIENT_ERRORS = (anvil.UsageError, anvil.BusyError, anvil.ClosedError, anvil.UnknownSessionError)


class Setup(msgspec.Struct, frozen=True):
    runtime: anvil.Runtime
    stores: bool
    lane_controls: bool
    logins: Callable[[], Logins]


class Server:
    """Serves one client. ``setup`` may fail, as with a broken config, and the next request tries it again."""

    def __init__(self, connection: Connection, setup: Callable[[], Setup]) -> None:
        self._connection = connection
        self._setup = setup
        self._client = requests.ClientCapabilities()
        self._channels: dict[str, Channel] = {}
        self._executor = KeyedExecutor()
        self._waiting: dict[object, str] = {}  # The topic of each request that the executor has, by id.
        self._cancelled: set[object] = set()
        self._announcements = KeyedExecutor()
        self._logged_out: set[str] = set()  # The providers whose keys were removed.

    def serve(self) -> None:
        """Answer requests until the input ends."""
        for request in self._connection.requests():
            params = request.params if isinstance(request.params, dict) else {}
            topic = str(params.get("sessionId"))
            if request.method in _ENDINGS and (channel := self._channels.get(topic)):
                channel.session.cancel()  # At once, before a later line can allow anything.
            checks_a_schema = request.method == "session/prompt" and "_meta" in params
            must_queue = "sessionId" in params and self._executor.has(topic)
            if request.method in _SLOW or checks_a_schema or must_queue:
                self._waiting[request.id] = topic
                if not self._executor.add(topic, functools.partial(self._answer_queued, request)):
                    self._answer_queued(request)
            else:
                self._answer(request)

    def wind_down(self) -> None:
        """Cancel every prompt, and give the requests that are under way a moment to be answered."""
        for channel in list(self._channels.values()):
            channel.session.cancel()
        self._executor.wait(timeout=0.7)

    def _route(self, request: Request) -> object:
        match request.method:
            case "session/cancel":
                return self._cancel(_params(request, requests.OfSession).session_id)
            case "$/cancel_request":
                return self._cancel_request(_params(request, requests.CancelRequest).request_id)
            case "authenticate" if self._client.runs_logins:
                return self._authenticate(_params(request, requests.Authenticate))
            case "auth/status":
                return self._auth_status()
            case "logout":
                return self._logout()
            case "session/fork":
                return self._fork(_params(request, requests.ForkSession))
            case "session/set_title":
                return self._set_title(_params(request, requests.SetTitle))
            case "session/prompt":
                prompt = _params(request, requests.Prompt)
                channel = self._channel(prompt.session_id)
                if refusal := self._refusal_after_logout(channel.session):
                    return refusal
                channel.prompt(request.id, prompt)
                return _LATER
            case "initialize":
                return self._initialize(_params(request, requests.Initialize))
            case "session/set_mode":
                mode = _params(request, requests.SetMode)
                channel = self._channel(mode.session_id)
                channel.session.permission_mode = mode.mode_id
                channel.announce_mode()
                return {}
            case "session/set_config_option":
                option = _params(request, requests.SetConfigOption)
                channel = self._channel(option.session_id)
                channel.set_option(option.config_id, option.value)
                return {"configOptions": channel.config_options()}
            case "session/new":
                return self._new(_params(request, requests.NewSession))
            case "session/load" | "session/resume":
                return self._load(_params(request, requests.LoadSession), request.method == "session/load")
            case "session/list":
                return list_sessions(self._setup().runtime, _params(request, requests.ListSessions))
            case "session/close":
                return self._close(_params(request, requests.OfSession).session_id)
            case "session/delete":
                return self._delete(_params(request, requests.OfSession).session_id)
        return rpc.Error(rpc.METHOD_NOT_FOUND, f"Anvil has no method {request.method!r:.100}.")

    def _answer_queued(self, request: Request) -> None:
        if request.id in self._cancelled:
            self._connection.respond(request.id, rpc.Error(rpc.REQUEST_CANCELLED, "It was cancelled."))
        else:
            self._answer(request)
        self._waiting.pop(request.id, None)

    def _answer(self, request: Request) -> None:
        try:
            result = self._route(request)
        except Exception as error:
            result = _error(request, error)
        if result is not _LATER:
            self._connection.respond(request.id, result)

    def _channel(self, session_id: str) -> Channel:
        if channel := self._channels.get(session_id):
            return channel
        raise anvil.UnknownSessionError(f"No open session has the id {session_id!r:.100}.")

    def _parent_of(self, session_id: str) -> Channel | None:
        return next((c for c in list(self._channels.values()) if c.translator.is_child(session_id)), None)

    # Quick methods

    def _initialize(self, params: requests.Initialize) -> Json:
        self._client = params.client_capabilities or self._client
        try:
            stores = self._setup().stores
        except anvil.ConfigError:  # session/new reports it, where an editor shows it.
            stores = True
        abilities = ["close", "delete", "additionalDirectories", "systemPrompt", "title"]
        abilities += ["list", "resume", "fork"] if stores else []
        return {
            "protocolVersion": 1,
            "agentInfo": {"name": "anvil", "title": "Anvil", "version": anvil.__version__},
            "authMethods": [_login_method(self._client)] if self._client.runs_logins else [],
            "agentCapabilities": {
                "loadSession": stores,
                "promptCapabilities": {"image": True, "embeddedContext": True},
                "mcpCapabilities": {"http": True, "sse": True},
                "sessionCapabilities": {name: {} for name in abilities},
                "auth": {"status": {}, "logout": {}},
            },
        }

    def _cancel(self, session_id: str) -> object:
        if channel := self._channels.get(session_id):
            channel.session.cancel()
        elif parent := self._parent_of(session_id):
            parent.session.cancel(lane=session_id)
        return {}

    def _cancel_request(self, request_id: Id) -> object:
        """Refuse a request that is still queued, or cancel a prompt. Any other request runs to its end."""

        def cancel_prompt() -> None:
            self._cancelled.discard(request_id)
            for channel in list(self._channels.values()):
                channel.cancel_request(request_id)

        if (topic := self._waiting.get(request_id)) is None:
            cancel_prompt()
        else:
            self._cancelled.add(request_id)
            if not self._executor.add(topic, cancel_prompt):
                cancel_prompt()
        return {}

    # Slow methods

    def _authenticate(self, params: requests.Authenticate) -> object:
        """Say whether the login, which has run in a terminal, was enough. Some clients ask."""
        if params.method_id != LOGIN:
            raise anvil.UsageError(f"There is no authentication method {params.method_id!r:.100}.")
        return self._refusal_without_model() or {}

    def _refusal_without_model(self) -> rpc.Error | None:
        """Return the error that makes a client offer the login, for as long as no model can be used."""
        runtime = self._setup().runtime
        try:
            runtime.default_model()
        except anvil.ConfigError as error:
            return rpc.Error(rpc.AUTH_REQUIRED, str(error))
        return None

    def _auth_status(self) -> Json:
        """Name the providers that have a key, and say whether the default model can be used."""
        runtime, sources = self._setup().runtime, self._setup().logins().key_sources()
        try:
            active = runtime.default_model().partition("::")[0]
            state = "authenticated" if active in sources else "not_required"
        except anvil.ConfigError:
            active, state = None, "unauthenticated"
        accounts = [
            {"label": f"{name} API key", "description": source, "active": name == active}
            for name, source in sources.items()
            if name != "responses" or name == active  # It shares the key of openai.
        ]
        return {"state": state, "accounts": accounts}

    def _logout(self) -> object:
        """Remove the saved keys of providers. A key in the environment is not Anvil's to remove."""
        logins = self._setup().logins()
        self._logged_out |= logins.key_sources().keys()
        for provider in logins.providers().values():
            logins.remove_key(provider)
        return {}

    def _refusal_after_logout(self, session: anvil.Session) -> rpc.Error | None:
        """Refuse a session whose key was removed, since it would go on with the key that it has read."""
        provider = (session.model or "").partition("::")[0]
        if provider in self._logged_out and provider not in self._setup().logins().key_sources():
            return rpc.Error(rpc.AUTH_REQUIRED, f"{provider}: no API key. Run `anvil login {provider}`.")
        return None

    def _set_title(self, params: requests.SetTitle) -> object:
        title = self._setup().runtime.rename_session(params.session_id, params.title)
        if channel := self._channels.get(params.session_id):
            channel.announce_title()
        return {"title": title}

    def _fork(self, params: requests.ForkSession) -> object:
        channel, source = self._new_channel(), self._channels.get(params.session_id)
        mode = source.session.permission_mode if source else None
        channel.session = self._setup().runtime.fork_session(
            params.session_id, params.cwd, permission_mode=mode, **channel.session_options(params)
        )
        channel.skip_replay()
        return self._opened(channel) | {"sessionId": channel.session.id}

    def _new(self, params: requests.NewSession) -> object:
        if self._client.runs_logins and (refusal := self._refusal_without_model()):
            return refusal
        channel = self._new_channel()
        channel.session = self._setup().runtime.new_session(params.cwd, **channel.session_options(params))
        return self._opened(channel) | {"sessionId": channel.session.id}

    def _load(self, params: requests.LoadSession, replay: bool) -> object:
        channel, mode = self._new_channel(), None
        if earlier := self._channels.get(params.session_id):  # An editor loads a thread that it reopens.
            self._check_reopening(earlier, params)
            mode = earlier.session.permission_mode
            self._close(params.session_id)
        channel.session = self._setup().runtime.load_session(
            params.session_id, params.cwd, permission_mode=mode, **channel.session_options(params)
        )
        try:
            if replay:
                channel.replay()
            else:
                channel.skip_replay()
        except BaseException:
            channel.session.close()
            raise
        return self._opened(channel)

    def _check_reopening(self, earlier: Channel, params: requests.LoadSession) -> None:
        """Refuse a load that cannot succeed, before the open session is closed for it."""
        if earlier.is_busy:
            raise anvil.BusyError("The session is running a prompt. Cancel that first.")
        if not self._setup().stores:
            raise anvil.UsageError("Sessions are not being stored, because of --no-store.")
        for folder in (params.cwd, *(params.additional_directories or ())):
            if not os.path.isdir(folder):
                raise anvil.UsageError(f"{folder!r:.300} is not a directory.")
        if Path(params.cwd).resolve() != earlier.session.cwd:
            raise anvil.UsageError(f"The session belongs to {earlier.session.cwd}, not to {params.cwd}.")

    def _close(self, session_id: str) -> object:
        self._channel(session_id).session.close()
        del self._channels[session_id]
        return {}

    def _delete(self, session_id: str) -> object:
        if session_id in self._channels or self._parent_of(session_id):  # A child is refused there.
            self._close(session_id)
        self._setup().runtime.delete_session(session_id)
        return {}

    def _new_channel(self) -> Channel:
        return Channel(self._connection, self._client, self._setup().lane_controls)

    def _opened(self, channel: Channel) -> Json:
        self._channels[channel.session.id], channel.mode = channel, channel.session.permission_mode
        due = time.monotonic() + ANNOUNCE_DELAY
        self._announcements.add("", lambda: channel.announce(due))
        return {"modes": channel.modes(), "configOptions": channel.config_options()}


def list_sessions(runtime: anvil.Runtime, params: requests.ListSessions) -> Json:
    """Return a page. Its cursor names its last session, so it holds in any process, whatever is deleted."""
    when, _, session_id = (params.cursor or "").partition(" ")
    try:
        after = (datetime.fromisoformat(when), session_id) if params.cursor else None
    except ValueError:
        raise anvil.UsageError(f"{params.cursor!r:.100} is no cursor that Anvil gave.") from None
    found = runtime.list_sessions(params.cwd, unused=False, limit=PAGE_SIZE + 1, after=after)
    sessions = [
        {"sessionId": info.id, "cwd": info.cwd, "updatedAt": info.updated_at.isoformat()}
        | without_nulls(title=info.title, additionalDirectories=info.additional_directories or None)
        for info in found[:PAGE_SIZE]
    ]
    if len(found) <= PAGE_SIZE:
        return {"sessions": sessions}
    return {"sessions": sessions, "nextCursor": f"{sessions[-1]['updatedAt']} {sessions[-1]['sessionId']}"}


def _login_method(client: requests.ClientCapabilities) -> Json:
    """Describe the login that a client can run for its user in a terminal."""
    name, about = "Save an API key", "Choose a model provider, and paste its key."
    method: Json = {"type": "terminal", "id": LOGIN, "name": name, "description": about, "args": ["login"]}
    if client.runs_logins_the_old_way:  # Such a client must be told the whole command.
        command = {"command": sys.executable, "args": ["-P", "-m", "anvil", "login"], "label": name}
        method["_meta"] = {"terminal-auth": command}
    return method


def _error(request: Request, error: Exception) -> rpc.Error:
    """Return the response to a request that failed. A failure that is not the client's is logged too."""
    cause = str(error)
    if not isinstance(error, anvil.AnvilError):
        cause = shortage(error) or f"Anvil failed unexpectedly: {error!r}"
    message = cause.encode(errors="replace").decode()
    if isinstance(error, anvil.UnknownSessionError) and isinstance(request.params, dict):
        return rpc.Error(rpc.RESOURCE_NOT_FOUND, message, {"sessionId": request.params.get("sessionId")})
    if isinstance(error, _CLIENT_ERRORS):
        return rpc.Error(rpc.INVALID_PARAMS, message)
    logger.warning("%s", cause)
    return rpc.Error(rpc.INTERNAL_ERROR, message)


def _params(request: Request, shape: type[P]) -> P:
    try:
        return msgspec.convert({} if request.params is None else request.params, shape)
    except msgspec.ValidationError as error:
        raise anvil.UsageError(f"Invalid params for {request.method}: {error}") from None
