"""Opens and closes the parts of one session, new or stored: its journal, workspace, sandbox and servers."""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.actors.messages import Consult
from anvil.actors.system import Address
from anvil.arguments import checked_directory
from anvil.catalog.team_file import TeamFile, check_bypass
from anvil.config.settings import load_settings
from anvil.core.cancel_token import CancelToken, Flag
from anvil.core.errors import ConfigError, UsageError
from anvil.core.records import StoredRecord
from anvil.core.results import storable
from anvil.core.tool import READ_ONLY_MODES, Label, PermissionMode
from anvil.engine.history import History, open_changes, restore
from anvil.permissions.remembered import SessionPermissions
from anvil.providers.registry import ModelSelection
from anvil.sessions.options import (
    SessionOptions,
    checked_options,
    session_environ,
    session_settings,
    session_tools,
)
from anvil.sessions.runtime_services import OnDemand, RuntimeServices, configured_rules
from anvil.store.session_journal import SessionJournal, StoredJournal
from anvil.tools.background import BackgroundCommands
from anvil.undo.session_snapshots import SessionSnapshots
from anvil.workspace.kept_outputs import KeptOutputs
from anvil.workspace.removal import remove_if_empty
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.lanes.checks import Checks
    from anvil.lanes.session_changes import SessionChanges
    from anvil.sandbox.sandbox import SessionSandbox


class SessionResources:
    """What a session's public handle and its prompt preparer both use. ``open`` makes most of it."""

    root: Address  # The session's actor, once that has started.

    def __init__(self, runtime: RuntimeServices, session_id: str, options: SessionOptions) -> None:
        self.runtime, self.id = runtime, session_id
        self.options = checked_options(runtime, options)
        self.settings = session_settings(runtime.settings, options)
        self.tools = session_tools(runtime, options.get("tools"))
        self._own = load_settings({name: options.get(name) for name in ("deny", "mcp_servers")}, {}, None)
        self.rules = [*runtime.rules, *configured_rules(self._own, {"deny": self._own.deny})]
        self.commands, self.unpaused = BackgroundCommands(), Flag()
        self.unpaused.set()
        self.on_close = contextlib.ExitStack()  # Close it once the actor has stopped, or ``open`` has failed.

    def open(self, wanted: Path | None, *, is_new: bool) -> History:
        """Create or load the session in a directory, by default its own, and open its parts."""
        runtime, options, settings = self.runtime, self.options, self.settings
        environ = session_environ(runtime, options.get("env"))
        additional = list(map(checked_directory, (*options["additional_directories"], *settings.add_dir)))
        cwd, stored = self._create(wanted or Path.cwd()) if is_new else self._load(wanted)
        self.models = self._select_model()
        self.team_files: Sequence[TeamFile] = runtime.discovery.team_files(cwd)  # As they were last read.
        self.workspace = self._open_workspace(cwd, environ, additional)
        history = restore(self._recovered(stored))
        self.meter = history.meter
        self.permissions = SessionPermissions(self._mode(), runtime.remembered(self.workspace.root))
        self.sandbox = self._open_sandbox() if settings.sandbox else None
        self.on_close.callback(self.workspace.close)
        self.snapshots = self._open_snapshots()
        self.changes = OnDemand(self._open_changes, lambda made: made.close(keeps_changes=runtime.stores))
        self.on_close.callback(self.changes.close)
        servers = runtime.trusted_servers(cwd, self.team_files) | self._own.mcp_servers
        runtime.hide_client_secrets(servers)
        self.mcp_servers = runtime.mcp.attach(
            cwd, servers, additional, options.get("on_elicitation"), tuple(options["elicitation_modes"])
        )
        self.on_close.callback(self.mcp_servers.close)
        return history

    @property
    def checks(self) -> Checks:
        from anvil.lanes.checks import Checks

        check = self.settings.check
        return Checks((check,) if check else (), self.settings, self.runtime.check_slots)

    def set_mode(self, mode: PermissionMode) -> None:
        """Change the permission mode, and store the choice."""
        check_bypass(mode, lambda: self.runtime.discovery.team_files(self.workspace.cwd))
        self.permissions.mode = mode
        self.journal.choose_mode(mode)

    def confirm(self, label: Label, token: CancelToken) -> bool:
        """Ask the user, from a thread that may block. A cancel counts as no."""
        answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        withdraw = token.on_cancel(lambda: answers.put(False))
        self.root.tell(Consult(label, token, answers.put))
        try:
            return answers.get()
        finally:
            withdraw()

    def screens_prompts(self) -> bool:
        """Whether the files had a hook for prompts when last read. A cancel cannot wait to read them anew."""
        hooks = (hook for file in self.team_files for hook in file.contents.hooks)
        return any(hook.event == "UserPromptSubmit" for hook in hooks)

    def _create(self, cwd: Path) -> tuple[Path, Sequence[StoredRecord]]:
        runtime, mode = self.runtime, self.options["permission_mode"]
        # This comes before the session is stored. A loaded one is checked at its first prompt.
        check_bypass(mode or self.settings.permission_mode, lambda: runtime.discovery.team_files(cwd))
        self.journal = SessionJournal(self.id, resumes_lanes=self.settings.resumes_lanes)
        if runtime.stores:
            runtime.store().query(lambda index: index.create(self.id, *self._location(cwd)))
            self.journal = StoredJournal(runtime.store(), self.id, redact=runtime.providers.redact)
            self.on_close.callback(self.journal.close)
        if mode:  # It counts as chosen, and so comes back when the session is loaded.
            self.journal.choose_mode(mode)
        return cwd, ()

    def _load(self, wanted: Path | None) -> tuple[Path, Sequence[StoredRecord]]:
        store = self.runtime.store()
        info, choices = store.query(lambda index: index.claim(self.id))
        self.journal = journal = StoredJournal(store, self.id, choices, self.runtime.providers.redact)
        self.on_close.callback(journal.close)
        cwd = wanted or checked_directory(info.cwd)
        if os.path.isdir(info.cwd) and not cwd.samefile(info.cwd):
            raise UsageError(f"The session {self.id} belongs to {info.cwd}, not to {cwd}.")
        stored = journal.load(info)
        store.query(lambda index: index.relocate(self.id, *self._location(cwd)))
        return cwd, stored

    def _location(self, cwd: Path) -> tuple[str, list[str]]:
        """Return the session's directories, as the index lists them."""
        return storable(str(cwd)), [storable(str(each)) for each in self.options["additional_directories"]]

    def _select_model(self) -> ModelSelection:
        """Choose model and effort: the caller's (and store them), else stored ones, else the settings."""
        providers, model = self.runtime.providers, self.options["model"]
        if isinstance(model, str):
            self.journal.choose(model=model)
        if effort := self.options["reasoning_effort"]:
            self.journal.choose(reasoning_effort=effort)
        model, chosen = model or self.runtime.model_source, self.journal.choices
        # A provider may have left the config. A wrong default is reported by the first prompt.
        with contextlib.suppress(ConfigError):
            model = model or (providers.qualify(chosen.model) if chosen.model else providers.default())
        effort = chosen.reasoning_effort or self.settings.reasoning_effort
        return ModelSelection(providers, model, effort)

    def _mode(self) -> PermissionMode:
        """Choose the permission mode. A stored choice cannot widen a runtime that was started read-only."""
        configured = self.settings.permission_mode
        stored = None if configured in READ_ONLY_MODES else self.journal.choices.permission_mode
        return self.options["permission_mode"] or stored or configured or "default"

    def _open_workspace(self, cwd: Path, environ: Mapping[str, str], additional: list[Path]) -> Workspace:
        runtime, outputs = self.runtime, KeptOutputs(self.runtime.dirs.outputs(self.id))
        has_programs = any(file.contents.programs for file in self.team_files)
        if has_programs and (folders := runtime.team_setup(cwd, self.team_files).program_folders):
            # The bin folders of plugins go last, so that they replace no program.
            environ = {**environ, "PATH": os.pathsep.join([environ.get("PATH") or os.defpath, *folders])}
        workspace = Workspace(
            cwd,
            environ=environ,
            additional=additional,
            private=runtime.dirs.private,
            outputs=outputs,
            redact=runtime.providers.redact,
        )
        workspace.patches = Path(os.path.realpath(runtime.dirs.patches(self.id)))
        workspace.runner.background.outlives = self.settings.keep_background and not self.settings.sandbox
        if not runtime.stores:
            self.on_close.callback(outputs.remove)
        self.on_close.callback(remove_if_empty, runtime.dirs.patches(self.id))
        return workspace

    def _recovered(self, stored: Sequence[StoredRecord]) -> Sequence[StoredRecord]:
        """Settle the changes that a kill left open, and return the records with those that say so."""
        dirs = self.runtime.dirs
        if not (open_changes(stored) or (os.path.isdir(dirs.landings) and os.listdir(dirs.landings))):
            return stored
        from anvil.lanes.landing import recover

        if records := recover(self.workspace, dirs, self.id, stored):
            self.journal.write(None, records)
        return [
            *stored,
            *(StoredRecord(n, None, None, each) for n, each in enumerate(records, len(stored) + 1)),
        ]

    def _open_sandbox(self) -> SessionSandbox:
        sandbox = self.runtime.open_sandbox(self.workspace, self.confirm)
        self.on_close.callback(sandbox.close)
        if self.settings.worktree_lanes or self.settings.attempts > 1:  # A mount needs its folder to exist.
            with contextlib.suppress(OSError):
                self.runtime.dirs.patches(self.id).mkdir(0o700, parents=True, exist_ok=True)
        return sandbox

    def _open_snapshots(self) -> SessionSnapshots | None:
        runtime = self.runtime
        if not runtime.stores or self.settings.no_undo or not self.options.get("undo", True):
            return None
        self.workspace.has_undo = True
        folder = runtime.dirs.snapshots(self.id)
        snapshots = SessionSnapshots(folder, self.workspace, self.journal, runtime.baselines)
        self.on_close.callback(snapshots.close)
        return snapshots

    def _open_changes(self) -> SessionChanges:
        from anvil.lanes.session_changes import SessionChanges

        runtime, spares = self.runtime, self.settings.max_parallel
        return SessionChanges(
            self.workspace, self.sandbox, self.snapshots, runtime.dirs, self.id, runtime.scratch, spares
        )
