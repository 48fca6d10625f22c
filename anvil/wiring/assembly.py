"""Wires one session's actor to its workspace, model, servers and journal, and takes it all down again."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from actors.cancel import Flag
from actors.events import Event
from actors.messages import Close, Report
from actors.ports import Address, Services, Tracer
from actors.session import RootSession
from actors.transcript import Transcript
from anvil.briefing.approvals import SessionApprovals
from anvil.briefing.selection import Selection
from anvil.settings import McpServer, PermissionMode
from anvil.store.archive import Archive
from anvil.tools.skills import headings_in
from anvil.tools.workspace import Workspace
from anvil.wiring.briefer import SessionBriefer
from anvil.wiring.shared import Shared

# A cancelled prompt ends within about a second. Only a store that another program has locked takes longer.
STOP_SECONDS = 15


class Assembly:
    def __init__(
        self,
        shared: Shared,
        archive: Archive,
        transcript: Transcript,
        selection: Selection,
        cwd: Path,
        additional: Sequence[Path],
        mode: PermissionMode,
        mcp_servers: Mapping[str, McpServer],
        sink: Callable[[Event], object] | None,
        lane_text: bool,
    ) -> None:
        settings, places = shared.settings, shared.places
        self.shared, self.archive, self.selection, self.mode = shared, archive, selection, mode
        self.workspace = Workspace(cwd, environ=shared.environ, additional=additional, private=places.private)
        self.credit = Flag()
        self.credit.set()
        self._closing = threading.Lock()
        self._servers = shared.mcp.attach(cwd, mcp_servers)
        approvals = SessionApprovals(shared.remembered(self.workspace.root))
        trace: Tracer = functools.partial(shared.trace.add, archive.session) if shared.trace else _no_trace
        services = Services(
            archive.session,
            shared.stage,
            archive,
            trace,
            approvals,
            self.credit,
            settings.max_parallel,
            watch_lanes=settings.lane_controls,
            lane_text=lane_text,
        )

        def behavior(me: Address) -> RootSession:
            def emit(event: Event) -> None:
                me.tell(Report(event))

            skills = headings_in(transcript.entries)
            brief = SessionBriefer(
                shared, archive.session, self.workspace, selection, approvals, self._servers, emit, skills
            )
            return RootSession(me, services, brief, transcript, mode, sink)

        try:
            self.actor = shared.stage.spawn(behavior)
        except BaseException:
            self._servers.close()
            raise

    def begin_close(self) -> None:
        """Does not wait, so that many sessions can end side by side."""
        self.actor.tell(Close())
        self.workspace.background.stop()

    def close(self) -> None:
        """Call it after ``begin_close``."""
        self.actor.thread.join(STOP_SECONDS)
        with self._closing:
            self._servers.close()
            self.workspace.close()
            self.archive.close()


def _no_trace(kind: str, lane: str | None, /, **fields: object) -> None:
    pass
