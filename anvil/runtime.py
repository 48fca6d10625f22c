"""The runtime: opens, lists and deletes sessions, and owns all that they share."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from actors.results import storable
from actors.transcript import Transcript
from anvil.arguments import check_keywords, checked_directory, checked_list, resolved
from anvil.briefing.selection import ModelSource
from anvil.catalog.agent import Agent
from anvil.config import load_settings
from anvil.errors import BusyError, ClosedError, LimitError, UsageError
from anvil.listings import AgentListing, list_agents
from anvil.places import Places
from anvil.providers.registry import ModelListing
from anvil.session import Session
from anvil.settings import Options, StrPath
from anvil.store.archive import NO_STORE, Archive
from anvil.store.info import Choices, SessionInfo
from anvil.wiring.assembly import Assembly
from anvil.wiring.opening import Opening, SessionOptions
from anvil.wiring.shared import Shared

if TYPE_CHECKING:
    from anvil.store.store import Store


class Runtime:
    """Runs sessions. Use it as a context manager, or call ``close``. Any thread may use it.

    Args:
        model: ``provider::name``, or an ``anvil.testing.ScriptedModel``.
        tools: Your own tools, beside the built-in ones. See ``anvil.tool``.
        builtin_tools: The only built-in tools to offer. None means all.
        agents: Agents beside those found in files, over which they win.
        store: Whether to keep sessions, so that they can be listed and loaded.
        user_files: False ignores the config, remembered approvals, and the home folder's agents and plugins.
        options: Other settings, by their names in the config. They win over the environment and the config.
    """

    def __init__(
        self,
        *,
        model: str | ModelSource | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        builtin_tools: Sequence[str] | None = None,
        agents: Sequence[Agent] = (),
        store: bool = False,
        user_files: bool = True,
        **options: Unpack[Options],
    ) -> None:
        check_keywords(options, Options)
        environ = dict(os.environ)
        places = Places.find(environ)
        self._source = model if isinstance(model, ModelSource) else None
        arguments = {**options, "model": None if self._source else model}
        settings = load_settings(arguments, environ, places.config_file if user_files else None)
        self._shared = Shared(
            settings,
            environ,
            places,
            tools=checked_list(tools, "tools"),
            builtin_tools=builtin_tools,
            agents=checked_list(agents, "agents"),
            user_files=user_files,
            arguments=[name for name, value in arguments.items() if value is not None],
        )
        self._stores = store
        self._sessions: dict[str, Session | None] = {}  # None while one is being opened or deleted.
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._closed = False
        atexit.register(self.close)  # Or commands would outlive a host that forgot to, with no timeout.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def new_session(self, cwd: StrPath = ".", **options: Unpack[SessionOptions]) -> Session:
        """Open a session in a directory.

        ``permission_mode`` and ``model`` override the runtime's. ``additional_directories`` are open to the
        tools too, and ``mcp_servers`` join those of the config. ``sink`` is told every event. A false
        ``lane_text`` keeps lanes' text and thoughts out of the events, so their requests can be retried.
        """
        directory, session_id = checked_directory(cwd), str(uuid.uuid4())
        with self._reserved(session_id):
            opening = Opening(self._shared, self._source, options)
            store = self._shared.store() if self._stores else None
            if store:
                store.query(lambda database: database.create(session_id, *opening.location(directory)))
            archive = Archive(store, session_id, Choices())
            opening.choose_first_mode(archive)
            return self._register(opening.assemble(archive, Transcript(), directory))

    def load_session(
        self, session_id: str, cwd: StrPath | None = None, **options: Unpack[SessionOptions]
    ) -> Session:
        """Open a stored session, with the keywords of ``new_session``.

        It goes on in its own directory. Another ``cwd`` is accepted only if that one no longer exists.
        """
        with self._reserved(session_id), contextlib.ExitStack() as undo:
            opening, store = Opening(self._shared, self._source, options), self._store()
            info, choices = store.query(lambda database: database.claim(session_id))
            archive = Archive(store, session_id, choices)
            undo.callback(archive.close)
            directory = checked_directory(info.cwd if cwd is None else cwd)
            if os.path.isdir(info.cwd) and not directory.samefile(info.cwd):
                raise UsageError(f"The session {session_id} belongs to {info.cwd}, not to {directory}.")
            transcript = Transcript()
            for _ in transcript.restore(record for _, record in archive.read(lanes=False)):
                pass
            store.query(lambda database: database.relocate(session_id, *opening.location(directory)))
            session = self._register(opening.assemble(archive, transcript, directory))
            undo.pop_all()
            return session

    def delete_session(self, session_id: str) -> None:
        """Close a session if it is open here, and erase it. An unknown id is no error."""
        if isinstance(session_id, str) and (session := self._sessions.get(session_id)):
            session.close()
        with self._reserved(session_id, counts=False):
            if self._has_database():
                self._store().query(lambda database: database.delete(session_id))
            if re.fullmatch(r"[0-9a-f-]{36}", session_id):  # Anything else could name another folder.
                import shutil

                shutil.rmtree(self._shared.places.patches(session_id), ignore_errors=True)

    def list_sessions(self, cwd: StrPath | None = None) -> list[SessionInfo]:
        """The stored sessions, of one directory or of all, the most recent first."""
        self._check_open()
        where = None if cwd is None else storable(str(resolved(cwd)))
        return self._store().query(lambda database: database.sessions(where)) if self._has_database() else []

    def list_agents(self, cwd: StrPath = ".") -> AgentListing:
        """The agents that a session in this directory would have, and the files that it would skip."""
        self._check_open()
        host_tools = [tool.spec.name for tool in self._shared.host_tools]
        return list_agents(self._shared.discovery.scan(checked_directory(cwd)), host_tools)

    def list_models(self) -> ModelListing:
        """Ask each configured provider what it serves."""
        self._check_open()
        return self._shared.providers.listing()

    def close(self) -> None:
        """Close every session, and end every thread and process of this runtime. May be called twice."""
        if any(session and session._is_calling for session in self._sessions.copy().values()):
            threading.Thread(target=self.close, name="anvil-close", daemon=True).start()
            return
        with self._closing:
            with self._changed:
                was_closed, self._closed = self._closed, True
                self._changed.wait_for(lambda: None not in self._sessions.values())
                sessions = [session for session in self._sessions.values() if session]
            for session in sessions:  # All are told before any is waited for.
                session._begin_close()
            for session in sessions:
                session.close()
            if not was_closed:
                self._shared.close()
                atexit.unregister(self.close)

    @contextlib.contextmanager
    def _reserved(self, session_id: str, *, counts: bool = True) -> Iterator[None]:
        """Hold an id while its session is opened or deleted."""
        if not isinstance(session_id, str) or storable(session_id) != session_id:
            raise UsageError(f"A session's id is text, not {session_id!r:.80}.")
        limit = self._shared.settings.max_sessions
        with self._changed:
            self._check_open()
            if session_id in self._sessions:
                raise BusyError(f"The session {session_id} is already open.")
            if counts and len(self._sessions) >= limit:
                raise LimitError(
                    f"The limit of {limit} open sessions is reached. Close one, or raise max_sessions."
                )
            self._sessions[session_id] = None
        try:
            yield
        finally:
            with self._changed:
                if self._sessions.get(session_id, False) is None:
                    del self._sessions[session_id]
                self._changed.notify_all()

    def _register(self, parts: Assembly) -> Session:
        session = Session(parts, self._forget)
        with self._changed:
            self._sessions[session.id] = session
        return session

    def _forget(self, session: Session) -> None:
        with self._changed:
            if self._sessions.get(session.id) is session:
                del self._sessions[session.id]

    def _has_database(self) -> bool:
        return self._stores and os.path.lexists(self._shared.places.database)

    def _store(self) -> Store:
        if not self._stores:
            raise UsageError(NO_STORE)
        return self._shared.store()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("The runtime is closed.")
