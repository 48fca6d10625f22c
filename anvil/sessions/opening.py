"""Opens a session, new or stored: from its spec to its running actor."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.actors.context import Caller, SessionServices
from anvil.actors.messages import Report
from anvil.actors.session_actor import RootSession
from anvil.actors.system import Address
from anvil.actors.threads import SupervisedActor
from anvil.arguments import checked_directory
from anvil.catalog.team_file import TeamFile, check_bypass
from anvil.core.cancel_token import CancelToken, Flag
from anvil.core.errors import ConfigError, UsageError
from anvil.core.events import Event
from anvil.core.prompt import Prompt
from anvil.core.records import StoredRecord
from anvil.core.results import storable
from anvil.core.tool import READ_ONLY_MODES, PermissionMode
from anvil.engine.history import History, open_changes, restore
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import Prepared, PromptConfig, PromptPreparer, SessionState
from anvil.permissions.remembered import SessionPermissions
from anvil.providers.model_selection import ModelSelection
from anvil.sessions.on_demand import OnDemand
from anvil.sessions.resources import Questions, SessionResources
from anvil.sessions.runtime_services import RuntimeServices
from anvil.sessions.session_tracer import SessionTracer
from anvil.sessions.spec import SessionSpec
from anvil.sessions.team_trust import trusted_servers, with_trusted_programs
from anvil.store.info import Choices
from anvil.store.session_journal import SessionJournal, StoredJournal
from anvil.undo.session_snapshots import SessionSnapshots
from anvil.workspace.kept_outputs import KeptOutputs
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.lanes.session_changes import SessionChanges
    from anvil.sandbox.sandbox import SessionSandbox


def open_session(runtime: RuntimeServices, spec: SessionSpec) -> tuple[SessionResources, SupervisedActor]:
    """If it fails, it leaves nothing open."""
    additional = [*spec.additional_directories, *map(checked_directory, runtime.settings.add_dir)]
    with contextlib.ExitStack() as undo:
        if spec.is_new:  # Before the session is stored. A loaded one is checked at its first prompt.
            wanted = spec.permission_mode or runtime.settings.permission_mode
            check_bypass(wanted, lambda: runtime.discovery.team_files(spec.cwd or Path.cwd()))
        journal, cwd, stored = (_create if spec.is_new else _load)(runtime, spec, undo.callback)
        if isinstance(spec.model, str):
            journal.choose(model=spec.model)
        if spec.reasoning_effort:
            journal.choose(reasoning_effort=spec.reasoning_effort)
        team_files = runtime.discovery.team_files(cwd)
        workspace = Workspace(
            cwd,
            environ=with_trusted_programs(runtime, cwd, team_files, spec.environ),
            additional=additional,
            private=runtime.dirs.private,
            outputs=KeptOutputs(runtime.dirs.outputs(spec.id)),
            redact=runtime.providers.redact,
        )
        workspace.patches = Path(os.path.realpath(runtime.dirs.patches(spec.id)))
        stored = _recovered(runtime, workspace, journal, stored)
        sandbox, questions = None, Questions()
        if runtime.settings.sandbox:
            from anvil.sessions.session_sandbox import open_sandbox

            sandbox = open_sandbox(runtime, workspace, questions.confirm)
            if runtime.settings.worktree_lanes or spec.attempts > 1:  # A mount needs its folder to exist.
                with contextlib.suppress(OSError):
                    workspace.patches.mkdir(0o700, parents=True, exist_ok=True)
        snapshots = _snapshots(runtime, workspace, journal) if spec.undo else None
        workspace.runner.background.outlives = runtime.settings.keep_background and sandbox is None
        history = restore(stored)
        servers = {**trusted_servers(runtime, cwd, team_files), **spec.mcp_servers}
        runtime.hide_client_secrets(servers)
        resources = SessionResources(
            runtime=runtime,
            journal=journal,
            workspace=workspace,
            permissions=SessionPermissions(
                _mode(runtime, spec, journal.choices), runtime.remembered(workspace.root)
            ),
            models=_models(runtime, spec, journal.choices),
            snapshots=snapshots,
            changes=OnDemand(
                lambda: _changes(runtime, workspace, sandbox, snapshots, spec.id),
                lambda changes: changes.close(keeps_changes=runtime.stores),
            ),
            questions=questions,
            meter=history.meter,
            unpaused=Flag(),
            instructions=spec.instructions,
            tools=spec.tools,
            rules=spec.rules,
            max_turns=spec.max_turns,
            max_cost_usd=spec.max_cost_usd,
            check=spec.check,
            around_check=spec.around_check,
            attempts=spec.attempts,
            sandbox=sandbox,
            mcp_servers=runtime.mcp.attach(
                cwd, servers, additional, spec.on_elicitation, spec.elicitation_modes
            ),
        )
        undo.callback(resources.close)
        resources.unpaused.set()
        workspace.has_undo = resources.snapshots is not None
        actor = runtime.actors.spawn(functools.partial(_root, resources, spec, history, team_files))
        undo.pop_all()
        return resources, actor


_Undo = Callable[[Callable[[], object]], object]
_Opened = tuple[SessionJournal, Path, Sequence[StoredRecord]]


def _create(runtime: RuntimeServices, spec: SessionSpec, on_failure: _Undo) -> _Opened:
    cwd, journal = (
        spec.cwd or Path.cwd(),
        SessionJournal(spec.id, resumes_lanes=runtime.settings.resumes_lanes),
    )
    if runtime.stores:
        runtime.store().query(lambda index: index.create(spec.id, *_location(spec, cwd)))
        journal = StoredJournal(runtime.store(), spec.id, redact=runtime.providers.redact)
        on_failure(journal.close)
    if spec.permission_mode:  # It counts as chosen, and so comes back when the session is loaded.
        journal.choose_mode(spec.permission_mode)
    return journal, cwd, ()


def _load(runtime: RuntimeServices, spec: SessionSpec, on_failure: _Undo) -> _Opened:
    store = runtime.store()
    info, choices = store.query(lambda index: index.claim(spec.id))
    journal = StoredJournal(store, spec.id, choices, runtime.providers.redact)
    on_failure(journal.close)
    cwd = spec.cwd or checked_directory(info.cwd)
    if os.path.isdir(info.cwd) and not cwd.samefile(info.cwd):
        raise UsageError(f"The session {spec.id} belongs to {info.cwd}, not to {cwd}.")
    stored = journal.load(info)
    store.query(lambda index: index.relocate(spec.id, *_location(spec, cwd)))
    return journal, cwd, stored


def _recovered(
    runtime: RuntimeServices, workspace: Workspace, journal: SessionJournal, stored: Sequence[StoredRecord]
) -> Sequence[StoredRecord]:
    """Settle the changes that a kill left open, and return the records with those that say so."""
    landings = runtime.dirs.landings
    if not (open_changes(stored) or (os.path.isdir(landings) and os.listdir(landings))):
        return stored
    from anvil.lanes.landing import recover

    if records := recover(workspace, runtime.dirs, journal.session, stored):
        journal.write(None, records)
    return [*stored, *(StoredRecord(len(stored) + n, None, None, each) for n, each in enumerate(records, 1))]


def _changes(
    runtime: RuntimeServices,
    workspace: Workspace,
    sandbox: SessionSandbox | None,
    undo: SessionSnapshots | None,
    session_id: str,
) -> SessionChanges:
    from anvil.lanes.session_changes import SessionChanges

    return SessionChanges(
        workspace, sandbox, undo, runtime.dirs, session_id, runtime.scratch, runtime.settings.max_parallel
    )


def _location(spec: SessionSpec, cwd: Path) -> tuple[str, list[str]]:
    """The session's directories, as the index lists them."""
    return storable(str(cwd)), [storable(str(folder)) for folder in spec.additional_directories]


def _mode(runtime: RuntimeServices, spec: SessionSpec, chosen: Choices) -> PermissionMode:
    """A runtime that was started read-only does not let a stored choice widen that."""
    configured = runtime.settings.permission_mode
    stored = None if configured in READ_ONLY_MODES else chosen.permission_mode
    return spec.permission_mode or stored or configured or "default"


def _models(runtime: RuntimeServices, spec: SessionSpec, chosen: Choices) -> ModelSelection:
    providers, model = runtime.providers, spec.model or runtime.model_source
    # A provider may have left the config. A wrong default is reported by the first prompt.
    with contextlib.suppress(ConfigError):
        model = model or (providers.qualify(chosen.model) if chosen.model else providers.default())
    effort = chosen.reasoning_effort or runtime.settings.reasoning_effort
    return ModelSelection(providers, runtime.settings.model_aliases, model, effort)


def _snapshots(
    runtime: RuntimeServices, workspace: Workspace, journal: SessionJournal
) -> SessionSnapshots | None:
    if not runtime.stores or runtime.settings.no_undo:
        return None
    return SessionSnapshots(runtime.dirs.snapshots(journal.session), workspace, journal, runtime.baselines)


def _root(
    resources: SessionResources,
    spec: SessionSpec,
    history: History,
    team_files: Sequence[TeamFile],
    me: Address,
) -> RootSession:
    runtime, resources.questions.root = resources.runtime, me
    caller = Caller()
    preparer = LazyPreparer(resources, lambda event: me.tell(Report(event)), team_files)
    services = SessionServices(
        session_id=spec.id,
        actors=runtime.actors,
        journal=resources.journal,
        trace=SessionTracer(runtime, spec.id, caller),
        caller=caller,
        permissions=resources.permissions,
        unpaused=resources.unpaused,
        max_parallel=runtime.settings.max_parallel,
        watch_lanes=runtime.settings.lane_controls or spec.lane_events,
        lane_text=spec.lane_text,
        snapshots=resources.snapshots,
        live_text=spec.live_text,
        before_change=resources.mcp_servers.note_change,
        before_own_change=resources.workspace.note_mutation,
        redact=runtime.providers.redact,
        screens_prompts=preparer.screens_prompts,
    )
    return RootSession(me, services, preparer, history, spec.sink)


class LazyPreparer:
    """Implements ``PromptPreparer``, by making the real one when the first prompt comes."""

    def __init__(
        self, session: SessionResources, emit: Callable[[Event], object], team_files: Sequence[TeamFile]
    ) -> None:
        def make() -> PromptPreparer:
            from anvil.sessions.prompt_preparer import SessionPromptPreparer

            return SessionPromptPreparer(session, emit, self._note)

        self._real = OnDemand(make)
        self._team_files = team_files

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared:
        return self._real().prepare(prompt, state, token)

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        return self._real().resume(progress, state, token)

    def screens_prompts(self) -> bool:
        """Whether the files had a hook for prompts when last read. A cancel cannot wait to read them anew."""
        hooks = (hook for file in self._team_files for hook in file.contents.hooks)
        return any(hook.event == "UserPromptSubmit" for hook in hooks)

    def _note(self, team_files: Sequence[TeamFile]) -> None:
        self._team_files = team_files
