"""The sandbox of a session or a lane. It starts with its first command, and lasts until it is closed."""

from __future__ import annotations

import abc
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from anvil.config.settings import Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.core.results import listed
from anvil.core.tool import Confirm, Label
from anvil.file_names import escape
from anvil.sandbox.bans import Bans, without_secrets
from anvil.sandbox.bubblewrap import Container, cannot_start, find_bwrap
from anvil.sandbox.guards import Ban, Guards
from anvil.sandbox.job import Job
from anvil.sandbox.mounts import Mount, discarding, in_place
from anvil.sandbox.planted import exposed, hold_planted
from anvil.sandbox.views import CopyMounts, copy_view, read_only_view, session_view
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

logger = logging.getLogger("anvil")

_RESTARTED = "The sandbox was started anew, which ended whatever was running in it."

_proven: set[str] = set()


class Confinement:
    """The place of one command in a sandbox. Give ``start`` to the runner. ``notes`` are for its result."""

    def __init__(self, container: Container, prepare: Callable[[Path, Mapping[str, str]], _Setting]) -> None:
        self.notes: list[str] = []
        self.may_have_read_secrets = False  # Known once the command has ended. Its output must not be shown.
        self._container = container
        self._prepare = prepare

    def start(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], *, has_input: bool, merge_stderr: bool
    ) -> Job:
        setting = self._prepare(cwd, env)
        return Job(self._container.control, argv, *setting, has_input=has_input, merge_stderr=merge_stderr)


_Setting = tuple[Path, dict[str, str]]  # A command's directory and environment, inside the sandbox.


class Sandbox(abc.ABC):
    """Any thread may use it. Read-only commands each get a short-lived one of their own."""

    def __init__(self, bwrap: str, bans: Bans) -> None:
        self.bans = bans
        self.bwrap = bwrap
        self._lock = threading.Lock()
        self._lasting: Container | None = None
        self._guarding: Guards = {}
        self._passing: set[Container] = set()
        self._is_stopped = False
        self.commands = 0  # Counts those whose writes are kept.

    @contextlib.contextmanager
    def command(self, token: CancelToken, *, read_only: bool = False) -> Iterator[Confinement]:
        """Raises ``ToolError`` if the sandbox cannot start, and ``CancelledError``."""
        guards = self.bans.current(token)
        self.commands += not read_only
        with (self._thrown_away if read_only else self._kept)(guards, token) as confinement:
            try:
                yield confinement
            finally:  # A cancel must not leave anything in place.
                self._inspect(confinement, guards, token, read_only=read_only)

    def _inspect(
        self, confinement: Confinement, before: Guards, token: CancelToken, *, read_only: bool
    ) -> Guards:
        """Look for guards that fell off during a command. Returns the guards as they are now."""
        after = self.bans.current(CancelToken())
        if paths := exposed(before, self._visible(after), self.bans.redact):
            confinement.may_have_read_secrets = True
            names = listed(list(map(escape, paths)), 5)
            confinement.notes.append(f"The output is withheld, since the hidden {names} changed meanwhile.")
        return after

    def _visible(self, guards: Guards) -> Guards:
        """Keep those whose real paths the sandbox shows."""
        return guards

    def stop(self) -> None:
        """Once this returns, nothing runs in it."""
        with self._lock:
            self._is_stopped = True
            for container in filter(None, (self._lasting, *self._passing)):
                container.stop()

    def close(self) -> None:
        self.stop()
        if self._lasting:
            self._lasting.close()

    def restart(self) -> None:
        """Take commands again after ``stop``."""
        self.close()
        self._lasting, self._is_stopped = None, False

    @abc.abstractmethod
    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]: ...

    def _setting(self, cwd: Path, env: Mapping[str, str]) -> _Setting:
        # An overlay counts as another file system, where Git would stop looking for a subfolder's repository.
        return cwd, {**_cleaned(tuple(env.items())), "PWD": str(cwd), "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}

    @contextlib.contextmanager
    def _kept(self, guards: Guards, token: CancelToken) -> Iterator[Confinement]:
        """A mount goes when the host replaces its file, and none can be added. So then it starts anew."""
        with self._lock:
            self._check_running()
            stale = self._lasting
            if stale and (stale.has_ended or _has_news(guards, self._guarding)):
                exposed(self._guarding, self._visible(guards), self.bans.redact)  # To a background process.
                self._lasting = None
                stale.close()
            if self._lasting is None:
                view = self._view(guards, token, read_only=False)
                self._lasting, self._guarding = Container(self.bwrap, view, token), guards
            confinement = Confinement(self._lasting, self._setting)
            if stale and stale is not self._lasting:
                confinement.notes.append(_RESTARTED)
        yield confinement

    @contextlib.contextmanager
    def _thrown_away(self, guards: Guards, token: CancelToken) -> Iterator[Confinement]:
        with self._lock:
            self._check_running()
            view = discarding(self._view(guards, token, read_only=True))
        with contextlib.closing(Container(self.bwrap, view, token)) as container:
            try:
                with self._lock:
                    self._check_running()
                    self._passing.add(container)
                yield Confinement(container, self._setting)
            finally:
                with self._lock:
                    self._passing.discard(container)

    def _check_running(self) -> None:
        if self._is_stopped:
            raise CancelledError("The sandbox has been closed.")


class SessionSandbox(Sandbox):
    """The sandbox of a session and its inherit and read-only lanes. It writes the real workspace.

    ``scratch`` gives a folder of Anvil's own for as long as it is entered, and ``data`` is Anvil's data
    folder. ``confirm`` asks whether a protected path that appeared during a command is the user's.
    """

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        scratch: Callable[[], contextlib.AbstractContextManager[Path]],
        data: Path,
        confirm: Confirm,
    ) -> None:
        """Starts nothing. Raises ``ToolError``."""
        self._write = [Path(os.path.realpath(folder)) for folder in settings.sandbox_write]
        self._writable = (workspace.cwd, *workspace.additional, *self._write)
        for folder in self._write:
            if not folder.is_dir() or workspace.is_private(folder):
                raise ToolError(f"--sandbox-write {escape(folder)}: it is no directory, or is Anvil's own.")
        bwrap = find_bwrap(workspace.environ, (workspace.root, *self._writable))
        super().__init__(bwrap, Bans(workspace, self._write, list(map(Path, settings.sandbox_hide))))
        self._workspace = workspace
        self._scratch = scratch
        self._data = data
        self._confirm = confirm
        self._cleanup = contextlib.ExitStack()
        self._tmp: Path | None = None

    def prove(self) -> None:
        """Start a bare sandbox with an overlay, unless this ``bwrap`` has done so before."""
        if self.bwrap not in _proven:
            with _needing_a_folder(), self._scratch() as empty:
                Container(self.bwrap, [Mount("overlay", empty, (empty,))], CancelToken()).close()
            _proven.add(self.bwrap)

    def for_copy(self, copy: CopyMounts, tmp: Path) -> Sandbox:
        """The sandbox of a worktree lane. Its owner closes it."""
        view = functools.partial(copy_view, self._workspace, self._write, copy, tmp)
        return _CopySandbox(
            self.bwrap, self.bans, view, copy.folder, self._workspace.cwd, [each.path for each in copy.layers]
        )

    def for_trial(self, layer: Path, tmp: Path) -> Sandbox:
        """Shows the workspace under a layer of changes, and throws all writes away. Its owner closes it."""
        cwd = self._workspace.cwd

        def view(guards: Guards) -> list[Mount]:
            mounts = read_only_view(
                self._workspace, self._write, self._git_folders(CancelToken()), tmp, guards
            )
            # A writable folder inside the workspace would cover the layer.
            mounts = [each for each in mounts if not (each.kind == "write" and cwd in each.path.parents)]
            changed = Mount("overlay", cwd, (cwd, layer))
            return discarding([changed if mount == in_place("write", cwd) else mount for mount in mounts])

        return _CopySandbox(self.bwrap, self.bans, view, cwd, cwd, [cwd])

    def close(self) -> None:
        super().close()
        self._cleanup.close()

    @contextlib.contextmanager
    def command(self, token: CancelToken, *, read_only: bool = False) -> Iterator[Confinement]:
        with self._lock:  # Anvil's own folders must exist, to be hidden.
            self._check_running()
            with _needing_a_folder():
                self._data.mkdir(0o700, parents=True, exist_ok=True)
                self._tmp = self._tmp or self._cleanup.enter_context(self._scratch())
        with super().command(token, read_only=read_only) as confinement:
            yield confinement

    def _inspect(
        self, confinement: Confinement, before: Guards, token: CancelToken, *, read_only: bool
    ) -> Guards:
        def is_the_users(paths: list[Path]) -> bool:
            names = listed([self._workspace.show(path) for path in paths], 20)
            title = (
                f"Keep {names}, which is protected and appeared during a command? Allow it if it is yours."
            )
            return self._confirm(Label(title, "edit", tuple(map(escape, paths))), token)

        after = super()._inspect(confinement, before, token, read_only=read_only)
        for note in () if read_only else hold_planted(before, after, self._writable, is_the_users):
            confinement.notes.append(note)
            logger.warning("%s", note)
        return after

    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        assert self._tmp is not None
        view = read_only_view if read_only else session_view
        return view(self._workspace, self._write, self._git_folders(token), self._tmp, guards)

    def _git_folders(self, token: CancelToken) -> list[Path]:
        """Where the repository is kept, which for a linked worktree or a submodule is not its ``.git``."""
        dot_git = self._workspace.root / ".git"
        if dot_git.is_file():
            with contextlib.suppress(ToolError):
                return [Git(dot_git.parent, self._workspace.runner, token).folder("--git-common-dir")]
        return [dot_git.resolve()] if dot_git.is_dir() else []


class _CopySandbox(Sandbox):
    """Its commands find the copy at the real path."""

    def __init__(
        self,
        bwrap: str,
        bans: Bans,
        view: Callable[[Guards], list[Mount]],
        copy: Path,
        real: Path,
        layered: Sequence[Path],
    ) -> None:
        self._layered = layered  # The real folders that show through the copy.
        super().__init__(bwrap, bans)
        self._mounts = view
        self._copy = copy
        self._real = real

    @contextlib.contextmanager
    def _kept(self, guards: Guards, token: CancelToken) -> Iterator[Confinement]:
        hidden = {path: guard for path, guard in guards.items() if Ban.READ in guard.ban}
        with super()._kept(hidden, token) as confinement:
            yield confinement

    def _visible(self, guards: Guards) -> Guards:
        def is_shown(path: Path) -> bool:
            if self._real not in path.parents:
                return True
            return any(map(path.is_relative_to, self._layered))

        return {path: guard for path, guard in guards.items() if is_shown(Path(path))}

    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        return self._mounts(guards)

    def _setting(self, cwd: Path, env: Mapping[str, str]) -> _Setting:
        """Anvil may be running in a Git hook, whose variables name the user's repository."""
        own = {name: value for name, value in env.items() if name not in _NAMING_A_REPOSITORY}
        return super()._setting(self._real / cwd.relative_to(self._copy), own)


_NAMING_A_REPOSITORY = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
)


@contextlib.contextmanager
def _needing_a_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_start(escape(str(error)), "It needs room in Anvil's cache and data folders.") from None


def _has_news(guards: Guards, mounted: Guards) -> bool:
    return any(guard.link is None and mounted.get(path) != guard for path, guard in guards.items())


@functools.lru_cache(4)
def _cleaned(environ: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return without_secrets(dict(environ))
