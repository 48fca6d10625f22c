"""The runtime: opens, lists and deletes sessions, and owns all that they share."""

from __future__ import annotations

import atexit
import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, Unpack

from anvil.arguments import check_keywords, checked_directory, checked_id, checked_list, resolved
from anvil.catalog.agent import Agent
from anvil.config.settings import RUNTIME_OPTIONS, StrPath
from anvil.core.errors import AnvilError, BusyError, ClosedError, LimitError, UnknownSessionError, UsageError
from anvil.core.redaction import Redactor
from anvil.core.results import storable
from anvil.providers.back_off import RequestMeter
from anvil.providers.registry import ModelListing, ModelSource
from anvil.session import Session
from anvil.sessions.opening import open_session
from anvil.sessions.options import SessionOptions
from anvil.sessions.resources import SessionResources
from anvil.sessions.runtime_services import RuntimeServices
from anvil.store.info import SessionInfo, unknown
from anvil.store.session_journal import TITLE_LENGTH

if TYPE_CHECKING:
    from anvil.listings import AgentListing
    from anvil.sessions.stored import StoredSession

MAX_ID_LENGTH = 1000


class Runtime:
    """Runs sessions. Use it as a context manager, or call ``close``. Any thread may use it.

    Args:
        model: ``provider::name``, or an ``anvil.testing.ScriptedModel``.
        tools: Your own tools, beside the built-in ones. See ``anvil.tool``.
        builtin_tools: The only built-in tools to offer. None means all.
        agents: Agents beside those found in files, over which they win.
        store: Whether to keep sessions, so that they can be listed and loaded.
        user_files: False ignores the config, remembered approvals and trust, and the home folder's files.
        request_meter: Paces, counts or refuses each request to a provider's model.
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
        request_meter: RequestMeter | None = None,
        **options: Any,
    ) -> None:
        check_keywords(options, RUNTIME_OPTIONS)
        self._services = RuntimeServices(
            options,
            model=model,
            tools=checked_list(tools, "tools"),
            builtin_tools=builtin_tools,
            agents=checked_list(agents, "agents"),
            stores=store,
            user_files=user_files,
        )
        self._services.providers.meter = request_meter
        self._sessions: dict[str, Session | None] = {}  # None while one is being opened or deleted.
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._closed = False
        atexit.register(self.close)  # Or commands would outlive a host that forgot to, with no timeout.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def environ(self) -> dict[str, str]:
        """The environment that commands start from: the host's, less the keys of providers."""
        return dict(self._services.environ)

    @property
    def redact(self) -> Redactor:
        """A function that returns a text with ``[redacted]`` in place of each secret that is known here."""
        return self._services.providers.redact

    def new_session(
        self, cwd: StrPath = ".", *, id: str | None = None, **options: Unpack[SessionOptions]
    ) -> Session:
        """Open a session in a directory, under an ``id`` of your own or a new one.

        ``permission_mode`` and ``model`` override the runtime's. ``additional_directories`` are open to the
        tools too, and ``mcp_servers`` join those of the config. ``sink`` is told every event. A false
        ``lane_text`` keeps lanes' text and thoughts out of the events, so their requests can be retried.
        """
        if id is not None and not 0 < len(checked_id(id)) <= MAX_ID_LENGTH:
            raise UsageError(f"A session's id has 1 to {MAX_ID_LENGTH} characters.")
        return self._open(id or str(uuid.uuid4()), checked_directory(cwd), options, is_new=True)

    def load_session(
        self, session_id: str, cwd: StrPath | None = None, **options: Unpack[SessionOptions]
    ) -> Session:
        """Open a stored session, with the keywords of ``new_session``.

        It goes on in its own directory. Another ``cwd`` is accepted only if that one no longer exists.
        """
        return self._open(session_id, cwd, options, is_new=False)

    def fork_session(
        self, session_id: str, cwd: StrPath | None = None, **options: Unpack[SessionOptions]
    ) -> Session:
        """Open a new session with the history of a stored one, and the arguments of ``load_session``.

        The two share only their directory. The first may be open elsewhere, and may be deleted later.
        """
        from anvil.sessions.stored import copy_session

        self._check_open()
        store, fork = self._services.store(), str(uuid.uuid4())
        info, _ = store.query(lambda index: index.look_up(checked_id(session_id)))
        store.query(lambda index: index.create(fork, info.cwd, ()))
        try:
            copy_session(self._services, session_id, fork)
            return self.load_session(fork, cwd, **options)
        except BaseException:
            with contextlib.suppress(AnvilError):
                self.delete_session(fork)
            raise

    def rename_session(self, session_id: str, title: str) -> str:
        """Set the title of an open or stored session. Returns it as it is kept: one line of 80 characters."""
        self._check_open()
        words = self.redact(storable(title)).split() if isinstance(title, str) else ()
        if not (title := "".join(filter(str.isprintable, " ".join(words)))[:TITLE_LENGTH].strip()):
            raise UsageError("A title is text that is not empty.")
        session = self._sessions.get(checked_id(session_id))
        if self._services.has_store:
            self._services.store().query(lambda index: index.rename(session_id, title))
        elif session is None:
            raise UnknownSessionError(unknown(session_id))
        if session:
            session._resources.journal.title = title
        return title

    def delete_session(self, session_id: str) -> None:
        """Close a session if it is open here, and erase it. An unknown id is no error."""
        from anvil.sessions.stored import erase_session

        if session := self._sessions.get(checked_id(session_id)):
            session.close()
        with self._reserved(session_id, counts=False):
            erase_session(self._services, session_id)

    def read_session(self, session_id: str, *, lanes: bool = False) -> StoredSession:
        """A stored session as it stands, even while it is open elsewhere. ``lanes`` adds their events."""
        from anvil.sessions.stored import read_session

        self._check_open()
        return read_session(self._services, checked_id(session_id), lanes=lanes)

    def list_sessions(
        self,
        cwd: StrPath | None = None,
        *,
        unused: bool = True,
        limit: int | None = None,
        after: tuple[datetime, str] | None = None,
    ) -> list[SessionInfo]:
        """The stored sessions, of one directory or of all, the most recent first.

        A false ``unused`` leaves out those that are closed and were never prompted. To get a next page, give
        as ``after`` the ``updated_at`` and ``id`` of the last session of the one before.
        """
        self._check_open()
        where = None if cwd is None else storable(str(resolved(cwd)))
        if not (limit is None or (isinstance(limit, int) and limit >= 0)):
            raise UsageError(f"limit must be a count, not {limit!r:.40}.")
        if not self._services.has_store:
            return []
        return self._services.store().query(lambda index: index.sessions(where, unused, limit, after))

    def list_agents(self, cwd: StrPath = ".") -> AgentListing:
        """The agents that a session in this directory would have, and the files that it would skip."""
        from anvil.listings import list_agents

        self._check_open()
        return list_agents(self._services, self._services.discovery.scan(checked_directory(cwd)))

    def default_model(self) -> str:
        """The model that a new session would use. Raises ``ConfigError`` if none can be used."""
        self._check_open()
        source = self._services.model_source
        return source.name if source else self._services.providers.usable_default()

    def list_models(self) -> ModelListing:
        """Ask each configured provider what it serves."""
        self._check_open()
        return self._services.providers.listing()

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
                self._services.close()
                atexit.unregister(self.close)

    @contextlib.contextmanager
    def _reserved(self, session_id: str, *, counts: bool = True, is_new: bool = False) -> Iterator[None]:
        """Hold an id while its session is opened or deleted."""
        limit = self._services.settings.max_sessions
        with self._changed:
            self._check_open()
            if session_id in self._sessions:
                raise (UsageError if is_new else BusyError)(f"The session {session_id} is already open.")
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

    def _open(
        self, session_id: str, cwd: StrPath | None, options: SessionOptions, *, is_new: bool
    ) -> Session:
        with self._reserved(checked_id(session_id), is_new=is_new):
            resources = SessionResources(self._services, session_id, options)
            folder = None if cwd is None else checked_directory(cwd)
            session = Session(resources, open_session(resources, folder, is_new=is_new), self._forget)
            with self._changed:
                self._sessions[session_id] = session
            return session

    def _forget(self, session: Session) -> None:
        with self._changed:
            if self._sessions.get(session.id) is session:
                del self._sessions[session.id]

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("The runtime is closed.")
