"""The options of a session: checked first, then combined with the settings and its stored choices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypedDict

from actors.events import Event
from actors.results import storable
from actors.transcript import Transcript
from anvil.arguments import check_keywords, checked_directory, checked_list, checked_mode
from anvil.briefing.selection import ModelSource, Selection
from anvil.config import load_settings
from anvil.errors import ConfigError, UsageError
from anvil.settings import McpServer, PermissionMode, StrPath
from anvil.store.archive import Archive
from anvil.wiring.assembly import Assembly
from anvil.wiring.shared import Shared


class Sink(Protocol):
    """Takes events on the session's own thread, so it must not block. A ``pykka.ActorRef`` is one."""

    def tell(self, message: Event, /) -> object: ...


class SessionOptions(TypedDict, total=False):
    """The keywords of ``new_session`` and ``load_session``."""

    permission_mode: PermissionMode | None
    model: str | ModelSource | None
    additional_directories: Sequence[StrPath]
    mcp_servers: Mapping[str, McpServer | Mapping[str, Any]]
    sink: Sink | None
    lane_text: bool


class Opening:
    def __init__(self, shared: Shared, source: ModelSource | None, options: SessionOptions) -> None:
        check_keywords(options, SessionOptions)
        self._shared = shared
        self._source = source
        mode, model, sink = options.get("permission_mode"), options.get("model"), options.get("sink")
        self._mode = None if mode is None else checked_mode(mode)
        self._model = model if model is None or isinstance(model, ModelSource) else shared.qualify(model)
        given = checked_list(options.get("additional_directories", ()), "additional_directories")
        self._given = [checked_directory(folder) for folder in given]
        self._additional = [*self._given, *map(checked_directory, shared.settings.add_dir)]
        self._servers = load_settings({"mcp_servers": options.get("mcp_servers")}, {}, None).mcp_servers
        if sink is not None and not callable(getattr(sink, "tell", None)):
            raise UsageError("sink must be a pykka.ActorRef, or another object with a tell method.")
        self._sink = sink.tell if sink is not None else None
        self._lane_text = options.get("lane_text", True)

    def choose_first_mode(self, archive: Archive) -> None:
        """The mode that a new session is opened in counts as chosen, and so comes back when it is loaded."""
        if self._mode:
            archive.choose_mode(self._mode)

    def location(self, cwd: Path) -> tuple[str, list[str]]:
        """The session's directories, as the store lists them."""
        return storable(str(cwd)), [storable(str(folder)) for folder in self._given]

    def assemble(self, archive: Archive, transcript: Transcript, cwd: Path) -> Assembly:
        if isinstance(self._model, str):
            archive.choose(model=self._model)
        shared, settings, chosen = self._shared, self._shared.settings, archive.choices
        # A runtime that was started read-only does not let a stored choice widen that.
        stored = None if settings.permission_mode == "readOnly" else chosen.permission_mode
        mode = self._mode or stored or settings.permission_mode or "default"
        effort = chosen.reasoning_effort or settings.reasoning_effort
        model = self._model or self._source or self._usable(chosen.model)
        selection = Selection(shared.providers, settings.model_aliases, model, effort)
        return Assembly(
            shared,
            archive,
            transcript,
            selection,
            cwd,
            self._additional,
            mode,
            self._servers,
            self._sink,
            self._lane_text,
        )

    def _usable(self, name: str | None) -> str | None:
        """A provider may have left the config. A wrong default is reported by the first prompt."""
        providers = self._shared.providers
        try:
            return providers.qualify(name) if name else providers.default()
        except ConfigError:
            return None
