"""The sandbox of a session or a lane. It starts with its first command, and lasts until it is closed."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from anvil.config.settings import Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.core.results import listed
from anvil.core.tool import Confirm, Label
from anvil.core.values import Value
from anvil.file_names import escape
from anvil.sandbox.bans import Bans, without_secrets
from anvil.sandbox.bubblewrap import Bubblewrap, Container, cannot_start, find_bwrap, probed
from anvil.sandbox.duplicates import duplicated
from anvil.sandbox.guards import Ban, Guards
from anvil.sandbox.hosts import Host, Hosts
from anvil.sandbox.job import Job
from anvil.sandbox.mounts import Mount, discarding, in_place
from anvil.sandbox.network import Ask, Network
from anvil.sandbox.planted import Watch, exposed
from anvil.sandbox.toolchains import Toolchains
from anvil.sandbox.views import CopyMounts, Views
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

_RESTARTED = "The sandbox was started anew, which ended whatever was running in it."
_NAMING_A_REPOSITORY = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
)


_View = contextlib.AbstractContextManager[list[Mount]]


class _Running(Value, frozen=True):
    container: Container
    network: Network


class Confinement:
    """The place of one command in a sandbox. Give ``start`` to the runner. ``notes`` are for its result."""

    def __init__(self, sandbox: Sandbox, running: _Running, guards: Guards) -> None:
        self.notes: list[str] = []
        self.may_have_read_secrets = False  # As of the last ``inspect``. Its output must then not be shown.
        self.network = running.network
        self._sandbox, self._container, self._guards = sandbox, running.container, guards
        self._job: Job | None = None

    @property
    def has_processes(self) -> bool:
        """Whether anything may still run in the sandbox."""
        return self._job is None or self._job.has_company

    def start(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], *, has_input: bool, merge_stderr: bool
    ) -> Job:
        setting = self._sandbox.setting(cwd, env, self.network.proxy_port)
        control = self._container.control
        self._job = Job(control, argv, *setting, has_input=has_input, merge_stderr=merge_stderr)
        return self._job

    def inspect(self) -> Guards:
        """Note what was refused, and look for guards that fell off. Returns the guards as they are now."""
        sandbox = self._sandbox
        after = sandbox.bans.current(CancelToken())
        if paths := exposed(self._guards, sandbox.visible(after), sandbox.bans.redact):
            self.may_have_read_secrets = True
            names = listed(list(map(escape, paths)), 5)
            self.notes.append(f"The output is withheld, since the hidden {names} changed meanwhile.")
        self.notes += self.network.take_notes(has_processes=self.has_processes)
        return after


class Sandbox(abc.ABC):
    """Any thread may use it. Read-only commands each get a short-lived one of their own."""

    ports: Sequence[int] | None = None  # Those to publish. Only a session's sandbox has any.

    def __init__(self, bwrap: Bubblewrap, bans: Bans, hosts: Hosts, views: Views, tmp: Path) -> None:
        self.bwrap, self.bans, self.hosts, self.views, self.tmp = bwrap, bans, hosts, views, tmp
        self._lock = threading.Lock()
        self._lasting: _Running | None = None
        self._guarding: Guards = {}
        self._passing: set[Container] = set()
        self._is_stopped = False
        self.commands = 0  # Counts those whose writes are kept.

    @contextlib.contextmanager
    def command(self, token: CancelToken, *, read_only: bool = False) -> Iterator[Confinement]:
        """Raises ``ToolError`` if the sandbox cannot start, and ``CancelledError``."""
        guards = self.bans.current(token)
        with (self._thrown_away if read_only else self._kept)(guards, token) as confinement:
            try:
                yield confinement
            finally:
                confinement.inspect()

    @contextlib.contextmanager
    def waiting_for(self, confinement: Confinement, token: CancelToken) -> Iterator[None]:
        """Attend to a command that runs in the background."""
        yield
        confinement.inspect()

    def leaving(self, token: CancelToken) -> contextlib.AbstractContextManager[None]:
        """Attend to a command that was approved to run outside."""
        return contextlib.nullcontext()

    def visible(self, guards: Guards) -> Guards:
        """Keep those whose real paths the sandbox shows."""
        return guards

    def setting(self, cwd: Path, env: Mapping[str, str], proxy_port: int) -> tuple[Path, dict[str, str]]:
        """Return a command's directory and environment, inside the sandbox."""
        cwd = Path("/tmp", cwd.relative_to(self.tmp)) if cwd.is_relative_to(self.tmp) else cwd
        env = _cleaned(tuple(env.items()))
        added = self.views.toolchains.variables(env, self._writable, proxy_port)
        # An overlay counts as another file system, where Git would stop looking for a subfolder's repository.
        return cwd, {**env, **added, "PWD": str(cwd), "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}

    def stop(self) -> None:
        """Once this returns, nothing runs in it."""
        with self._lock:
            self._is_stopped = True
            for container in self._passing | ({self._lasting.container} if self._lasting else set()):
                container.stop()

    def close(self) -> None:
        self.stop()
        if self._lasting:
            self._lasting.container.close()

    def restart(self) -> None:
        """Take commands again after ``stop``."""
        self.close()
        self._lasting, self._is_stopped = None, False

    @property
    def _writable(self) -> Sequence[Path]:
        return self.views.writable

    @abc.abstractmethod
    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]: ...

    def _start(self, view: Sequence[Mount], ports: Sequence[int] | None, token: CancelToken) -> _Running:
        container = Container(self.bwrap, view, token)
        try:
            return _Running(container, Network(container, self.hosts, ports))
        except (OSError, RuntimeError) as error:
            container.close()
            raise cannot_start(f"its proxy cannot listen: {error}") from None

    @contextlib.contextmanager
    def _kept(self, guards: Guards, token: CancelToken) -> Iterator[Confinement]:
        """A mount goes when the host replaces its file, and none can be added. So then it starts anew."""
        with self._lock:
            self._check_running()
            stale, wanted = self._lasting, self._mounted(guards)
            if stale and (stale.container.has_ended or _has_news(wanted, self._guarding)):
                exposed(self._guarding, self.visible(wanted), self.bans.redact)  # To a background process.
                self._lasting = None
                stale.container.close()
            if self._lasting is None:
                view = self._view(wanted, token, read_only=False)
                self._lasting, self._guarding = self._start(view, self.ports, token), wanted
            self.commands += 1
            confinement = Confinement(self, self._lasting, guards)
            if stale and stale is not self._lasting:
                confinement.notes.append(_RESTARTED)
        yield confinement

    def _mounted(self, guards: Guards) -> Guards:
        return guards

    @contextlib.contextmanager
    def _thrown_away(self, guards: Guards, token: CancelToken) -> Iterator[Confinement]:
        with self._lock:
            self._check_running()
            view = self._view(guards, token, read_only=True)
        with contextlib.ExitStack() as cleanup:
            running = self._start(cleanup.enter_context(self._discarding(view, token)), None, token)
            cleanup.callback(running.container.close)
            try:
                with self._lock:
                    self._check_running()
                    self._passing.add(running.container)
                yield Confinement(self, running, guards)
            finally:
                with self._lock:
                    self._passing.discard(running.container)

    def _discarding(self, view: list[Mount], token: CancelToken) -> _View:
        return contextlib.nullcontext(discarding(view, self.bwrap.has_overlays))

    def _check_running(self) -> None:
        if self._is_stopped:
            raise CancelledError("The sandbox has been closed.")


class SessionSandbox(Sandbox):
    """The sandbox of a session and its inherit and read-only lanes. It writes the real workspace.

    ``scratch`` gives a folder of Anvil's own for as long as it is entered, and ``data`` is Anvil's data
    folder. ``confirm`` asks the user about a host, or about a protected path that has appeared.
    """

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        scratch: Callable[[], contextlib.AbstractContextManager[Path]],
        data: Path,
        confirm: Confirm,
    ) -> None:
        """Finds out what ``bwrap`` can do here, and gives the workspace its ``/tmp``.

        Raises ``ToolError``.
        """
        write = [Path(os.path.realpath(folder)) for folder in settings.sandbox_write]
        for folder in write:
            if not folder.is_dir() or workspace.is_private(folder):
                raise ToolError(f"--sandbox-write {escape(folder)}: it is no directory, or is Anvil's own.")
        hosts, environ = Hosts(settings.sandbox_host, workspace.environ), workspace.environ
        path = find_bwrap(environ, (workspace.root, *workspace.additional, *write))
        with _needing_a_folder(), contextlib.ExitStack() as cleanup:
            own = cleanup.enter_context(scratch())
            (tmp := own / "tmp").mkdir()
            (blank := own / "blank").write_text(
                "<settings/>\n"
            )  # As Java properties, it sets nothing either.
            bwrap = probed(path, tmp)
            self._cleanup = cleanup.pop_all()
        tools = Toolchains(
            environ, workspace.cwd, has_overlays=bwrap.has_overlays, is_online=bool(hosts.allowed)
        )
        bans = Bans(workspace, write, list(map(Path, settings.sandbox_hide)))
        super().__init__(bwrap, bans, hosts, Views(workspace, write, tools, blank), tmp)
        self.ports, workspace.tmp = settings.sandbox_port, tmp
        self.watch = Watch(workspace, bans, self._writable, confirm)
        self._workspace, self._data, self._confirm = workspace, data, confirm

    def for_copy(self, copy: CopyMounts, tmp: Path) -> Sandbox:
        """The sandbox of a worktree lane. Its owner closes it."""
        view = functools.partial(self.views.copy, copy, tmp)
        return _CopySandbox(self, view, tmp, copy.folder, [each.path for each in copy.layers])

    def for_trial(self, layer: Path, tmp: Path) -> Sandbox:
        """Shows the workspace under a layer of changes, and throws all writes away. Its owner closes it."""
        cwd = self._workspace.cwd

        def view(guards: Guards) -> list[Mount]:
            mounts = self.views.read_only(self._git_folders(CancelToken()), tmp, guards)
            # A writable folder inside the workspace would cover the layer.
            mounts = [each for each in mounts if not (each.kind == "write" and cwd in each.path.parents)]
            changed = Mount("overlay", cwd, (cwd, layer))
            return discarding([changed if mount == in_place("write", cwd) else mount for mount in mounts])

        return _CopySandbox(self, view, tmp, cwd, [cwd])

    def close(self) -> None:
        with self._cleanup:
            super().close()
            self.watch.finish()

    @contextlib.contextmanager
    def command(self, token: CancelToken, *, read_only: bool = False) -> Iterator[Confinement]:
        self._check_running()
        with _needing_a_folder():  # Anvil's own folders must exist, to be hidden.
            self._data.mkdir(0o700, parents=True, exist_ok=True)
        if read_only:
            with super().command(token, read_only=True) as confinement:
                yield confinement
            return
        before = self.watch.settle(token)
        with self._kept(before, token) as confinement:
            try:
                with confinement.network.asking(self._asker(token)):
                    yield confinement
            finally:  # A cancel must not leave anything in place.
                after = confinement.inspect()
                self.watch.judge(before, after, token, goes_on=confinement.has_processes)
                confinement.notes += self.watch.take_notes()

    @contextlib.contextmanager
    def waiting_for(self, confinement: Confinement, token: CancelToken) -> Iterator[None]:
        with super().waiting_for(confinement, token), confinement.network.asking(self._asker(token)):
            yield
        self.watch.settle(token)
        confinement.notes += self.watch.take_notes()

    def leaving(self, token: CancelToken) -> contextlib.AbstractContextManager[None]:
        return self.watch.excusing(token)

    def _asker(self, token: CancelToken) -> Ask:
        def ask(host: Host) -> bool:
            return self._confirm(
                Label(f"Let commands reach {host} for the rest of this session?", "fetch"), token
            )

        return ask

    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        view = self.views.read_only if read_only else self.views.session
        return view(self._git_folders(token), self.tmp, guards)

    def _git_folders(self, token: CancelToken) -> list[Path]:
        """Where the repository is kept, which for a linked worktree or a submodule is not its ``.git``."""
        dot_git = self._workspace.root / ".git"
        if dot_git.is_file():
            with contextlib.suppress(ToolError):
                return [Git(dot_git.parent, self._workspace.runner, token).folder("--git-common-dir")]
        return [dot_git.resolve()] if dot_git.is_dir() else []


class _CopySandbox(Sandbox):
    """Its commands find the copy at the real path. ``layered`` are the real folders that show through."""

    def __init__(
        self,
        session: Sandbox,
        view: Callable[[Guards], list[Mount]],
        tmp: Path,
        copy: Path,
        layered: Sequence[Path],
    ) -> None:
        super().__init__(session.bwrap, session.bans, session.hosts, session.views, tmp)
        self._mounts, self._copy, self._layered = view, copy, layered
        self._real = session.views.workspace.cwd

    def visible(self, guards: Guards) -> Guards:
        def is_shown(path: Path) -> bool:
            return self._real not in path.parents or any(map(path.is_relative_to, self._layered))

        return {path: guard for path, guard in guards.items() if is_shown(Path(path))}

    def setting(self, cwd: Path, env: Mapping[str, str], proxy_port: int) -> tuple[Path, dict[str, str]]:
        """Anvil may be running in a Git hook, whose variables name the user's repository."""
        own = {name: value for name, value in env.items() if name not in _NAMING_A_REPOSITORY}
        cwd = cwd if cwd.is_relative_to(self.tmp) else self._real / cwd.relative_to(self._copy)
        return super().setting(cwd, own, proxy_port)

    @property
    def _writable(self) -> Sequence[Path]:
        return [self._real]

    def _mounted(self, guards: Guards) -> Guards:
        return {path: guard for path, guard in guards.items() if Ban.READ in guard.ban}

    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        return self._mounts(guards)

    def _discarding(self, view: list[Mount], token: CancelToken) -> _View:
        if self.bwrap.has_overlays:
            return super()._discarding(view, token)
        return duplicated(view, self.bwrap, self.tmp, self.views.workspace.runner, token)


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
