"""What one open session holds."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from anvil.actors.messages import Consult
from anvil.actors.system import Address
from anvil.catalog.team_file import check_bypass
from anvil.core.cancel_token import CancelToken, Flag
from anvil.core.tool import Label, PermissionMode
from anvil.core.values import Value
from anvil.engine.usage import UsageMeter
from anvil.mcp.attachment import Attachment
from anvil.permissions.remembered import SessionPermissions
from anvil.providers.model_selection import ModelSelection
from anvil.sessions.on_demand import OnDemand
from anvil.sessions.runtime_services import RuntimeServices
from anvil.store.session_journal import SessionJournal
from anvil.tools.background import BackgroundCommands
from anvil.undo.session_snapshots import SessionSnapshots
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.lanes.checks import Checks
    from anvil.lanes.session_changes import SessionChanges
    from anvil.permissions.rules import WrittenRule
    from anvil.sandbox.sandbox import SessionSandbox
    from anvil.sessions.tool_choice import ToolChoice


class Questions:
    """Lets a thread that may block ask the user, once the session's ``root`` actor is known."""

    root: Address

    def confirm(self, label: Label, token: CancelToken) -> bool:
        """Implements ``Confirm``. A cancel counts as no."""
        answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        withdraw = token.on_cancel(lambda: answers.put(False))
        self.root.tell(Consult(label, token, answers.put))
        try:
            return answers.get()
        finally:
            withdraw()


class SessionResources(Value, frozen=True, kw_only=True):
    """The parts of one session, which its public handle and its prompt preparer both use."""

    runtime: RuntimeServices
    journal: SessionJournal
    workspace: Workspace
    permissions: SessionPermissions
    models: ModelSelection
    mcp_servers: Attachment
    snapshots: SessionSnapshots | None
    questions: Questions
    meter: UsageMeter
    unpaused: Flag
    instructions: str  # What the caller adds to the root's system prompt.
    tools: Callable[[], ToolChoice]
    rules: Sequence[WrittenRule]
    max_turns: int
    max_cost_usd: float
    check: str | None
    around_check: Callable[[], contextlib.AbstractContextManager[object]]
    attempts: int
    sandbox: SessionSandbox | None
    changes: OnDemand[SessionChanges]
    commands: BackgroundCommands = msgspec.field(default_factory=BackgroundCommands)
    on_close: contextlib.ExitStack[None] = msgspec.field(default_factory=contextlib.ExitStack)

    @property
    def checks(self) -> Checks:
        from anvil.lanes.checks import Checks

        return Checks((self.check,) if self.check else (), self.runtime.settings, self.runtime.check_slots)

    def set_mode(self, mode: PermissionMode) -> None:
        """Change the permission mode, and store the choice."""
        check_bypass(mode, lambda: self.runtime.discovery.team_files(self.workspace.cwd))
        self.permissions.mode = mode
        self.journal.choose_mode(mode)

    def close(self) -> None:
        """Call it once the session's actor has stopped."""
        self.on_close.close()
        self.mcp_servers.close()
        self.changes.close()
        if self.snapshots:
            self.snapshots.close()
        self.workspace.close()
        if self.sandbox:
            self.sandbox.close()
        with contextlib.suppress(OSError):
            self.runtime.dirs.patches(self.journal.session).rmdir()
        if self.workspace.outputs and not self.runtime.stores:
            self.workspace.outputs.remove()
        self.journal.close()
