"""The sandbox of a session or a lane. It starts with its first command, and lasts until it is closed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from anvil.config.settings import Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.core.results import listed
from anvil.core.tool import Confirm, Label
from anvil.file_names import escape
from anvil.sandbox.bans import Ban, Bans, Guards, Watch
from anvil.sandbox.bubblewrap import Bubblewrap, Container, Job, cannot_start, find_bwrap, probed
from anvil.sandbox.hosts import Host, Hosts
from anvil.sandbox.mounts import Mount, discarding, in_place
from anvil.sandbox.network import Networked
from anvil.sandbox.views import CopyMounts, Toolchains, Views, without_secrets
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace

_RESTARTED = "The sandbox was started anew, which ended whatever was running in it."
_NAMING_A_REPOSITORY = re.compile("GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)")
_COPY_SECS = 600
_SIGNS = {
    "lets commands write only the workspace and /tmp, and not .git or other protected paths": (
        "read-only file system, readonly database, erofs, device or resource busy"
    ),
    "has its own localhost, and no network but an HTTP proxy to the hosts that --sandbox-host names": (
        "network is unreachable, connection refused, name resolution, not resolve, couldn't connect, "
        "not connect, cannot connect, failed to connect, dns error, enetunreach, econnrefused, eai_again"
    ),
    "hides keys, denied paths and the host's sockets": "permission denied, eacces",
}


class Confinement:
    """The place of one command in a sandbox. Give ``start`` to the runner. ``notes`` are for its result."""

    def __init__(self, sandbox: Sandbox, container: Networked, guards: Guards) -> None:
        self.notes: list[str] = []
        self.may_have_read_secrets = False  # As of the last ``inspect``. Its output must then not be shown.
        self._sandbox, self.container, self._guards = sandbox, container, guards
        self._job: Job | None = None

    @property
    def has_processes(self) -> bool:
        """Whether anything may still run in the sandbox."""
        return self._job is None or self._job.has_company

    def start(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], *, has_input: bool, merge_stderr: bool
    ) -> Job:
        setting = self._sandbox.setting(cwd, env, self.container.proxy_port)
        self._job = Job(
            self.container.control, argv, *setting, has_input=has_input, merge_stderr=merge_stderr
        )
        return self._job

    def inspect(self) -> Guards:
        """Note what was refused, and look for guards that fell off. Returns the guards as they are now."""
        after = self._sandbox.bans.current(CancelToken())
        if paths := self._sandbox.bans.exposed(self._guards, self._sandbox.visible(after)):
            self.may_have_read_secrets = True
            names = listed(list(map(escape, paths)), 5)
            self.notes.append(f"The output is withheld, since the hidden {names} changed meanwhile.")
        self.notes += self.container.take_notes(has_processes=self.has_processes)
        return after


class Sandbox:
    """Confines commands, for any thread. They share one container, but each read-only one gets its own."""

    ports: Sequence[int] | None = None  # Those to publish. Only a session's sandbox has any.

    def __init__(self, bwrap: Bubblewrap, bans: Bans, hosts: Hosts, views: Views, tmp: Path) -> None:
        self.bwrap, self.bans, self.hosts, self.views, self.tmp = bwrap, bans, hosts, views, tmp
        self._writable: Sequence[Path] = views.writable
        self._lock = threading.Lock()
        self._lasting: Networked | None = None
        self._guarding: Guards = {}
        self._passing: set[Container] = set()
        self._is_stopped = False
        self.commands = 0  # Counts those whose writes are kept.

    @contextlib.contextmanager
    def command(self, token: CancelToken, *, read_only: bool = False) -> Iterator[Confinement]:
        """Confine one command. Raises ``ToolError`` if the sandbox cannot start, and ``CancelledError``."""
        guards = self.bans.current(token)
        with contextlib.ExitStack() as stack:
            confinement = self._thrown_away(guards, token, stack) if read_only else self._kept(guards, token)
            stack.callback(confinement.inspect)
            yield confinement

    @contextlib.contextmanager
    def waiting_for(self, confinement: Confinement, token: CancelToken) -> Iterator[None]:
        """Wrap a wait for a command that runs in the background."""
        yield
        confinement.inspect()

    def leaving(self, token: CancelToken) -> contextlib.AbstractContextManager[None]:
        """Wrap a command that was approved to run outside."""
        return contextlib.nullcontext()

    def visible(self, guards: Guards) -> Guards:
        """Keep the guards whose real paths the sandbox shows."""
        return guards

    def setting(self, cwd: Path, env: Mapping[str, str], proxy_port: int) -> tuple[Path, dict[str, str]]:
        """Return a command's directory and environment, inside the sandbox."""
        cwd = Path("/tmp", cwd.relative_to(self.tmp)) if cwd.is_relative_to(self.tmp) else cwd
        env = without_secrets(tuple(env.items()))
        added = self.views.toolchains.variables(env, self._writable, proxy_port)
        # An overlay counts as another file system, where Git would stop looking for a subfolder's repository.
        return cwd, {**env, **added, "PWD": str(cwd), "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}

    def stop(self) -> None:
        """End all that runs in it, and take no more commands."""
        with self._lock:
            self._is_stopped = True
            for container in filter(None, (*self._passing, self._lasting)):
                container.stop()

    def close(self) -> None:
        self.stop()
        if self._lasting:
            self._lasting.close()

    def restart(self) -> None:
        """Take commands again after ``stop``."""
        self.close()
        self._lasting, self._is_stopped = None, False

    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        return self.views.session(self.tmp, guards, token, read_only=read_only)

    def _mounted(self, guards: Guards) -> Guards:
        """Keep the guards that need a mount."""
        return guards

    def _discarding(self, view: list[Mount], token: CancelToken, stack: contextlib.ExitStack) -> list[Mount]:
        return discarding(view, self.bwrap.has_overlays)

    def _kept(self, guards: Guards, token: CancelToken) -> Confinement:
        """Use the lasting container. No mount can be added to it, so it starts anew if a guard needs one."""
        with self._lock:
            self._check_running()
            stale, wanted = self._lasting, self._mounted(guards)
            changed = (guard for path, guard in wanted.items() if self._guarding.get(path) != guard)
            if stale and (stale.has_ended or any(guard.link is None for guard in changed)):
                self.bans.exposed(self._guarding, self.visible(wanted))  # To a background process.
                self._lasting = None
                stale.close()
            if self._lasting is None:
                view = self._view(wanted, token, read_only=False)
                self._lasting = Networked(self.bwrap, view, self.hosts, self.ports, token)
                self._guarding = wanted
            self.commands += 1
            confinement = Confinement(self, self._lasting, guards)
            if stale and stale is not self._lasting:
                confinement.notes.append(_RESTARTED)
        return confinement

    def _thrown_away(self, guards: Guards, token: CancelToken, stack: contextlib.ExitStack) -> Confinement:
        """Start a container for one read-only command, which lasts until the stack closes."""
        with self._lock:
            self._check_running()
            view = self._view(guards, token, read_only=True)
        container = Networked(self.bwrap, self._discarding(view, token, stack), self.hosts, None, token)

        @stack.callback
        def close() -> None:
            with self._lock:
                self._passing.discard(container)
            container.close()

        with self._lock:
            self._check_running()
            self._passing.add(container)
        return Confinement(self, container, guards)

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
        """Find out what ``bwrap`` can do here, and give the workspace its ``/tmp``. Raises ``ToolError``."""
        write = [Path(os.path.realpath(folder)) for folder in settings.sandbox_write]
        for folder in write:
            if not folder.is_dir() or workspace.is_private(folder):
                raise ToolError(f"--sandbox-write {escape(folder)}: it is no directory, or is Anvil's own.")
        hosts, environ = Hosts(settings.sandbox_host, workspace.environ), workspace.environ
        path = find_bwrap(environ, (workspace.root, *workspace.additional, *write))
        with _needing_a_folder(), contextlib.ExitStack() as cleanup:
            own = cleanup.enter_context(scratch())
            tmp, blank = own / "tmp", own / "blank"
            tmp.mkdir()
            blank.write_text("<settings/>\n")  # As Java properties, it sets nothing either.
            bwrap = probed(path, tmp)
            self._cleanup = cleanup.pop_all()
        tools = Toolchains(workspace, has_overlays=bwrap.has_overlays, is_online=bool(hosts.allowed))
        bans = Bans(workspace, write, list(map(Path, settings.sandbox_hide)))
        super().__init__(bwrap, bans, hosts, Views(workspace, write, tools, blank), tmp)
        self.ports = settings.sandbox_port
        workspace.tmp = tmp
        self.watch = Watch(bans, self._writable, confirm)
        self._data, self._confirm = data, confirm

    def for_copy(self, copy: CopyMounts, tmp: Path) -> Sandbox:
        """Make the sandbox of a worktree lane. Its owner closes it."""
        return _CopySandbox(self, copy, tmp, functools.partial(self.views.copy, copy, tmp))

    def for_trial(self, layer: Path, tmp: Path) -> Sandbox:
        """Make a sandbox that shows a layer of changes on the workspace, for a check. Its owner closes it."""
        cwd = self.views.workspace.cwd
        whole = CopyMounts(cwd, (in_place("overlay", cwd),))
        return _CopySandbox(self, whole, tmp, functools.partial(self.views.trial, layer, tmp))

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
        confinement = self._kept(before, token)
        try:
            with confinement.container.asking(functools.partial(self._may_reach, token)):
                yield confinement
        finally:  # A cancel must not leave anything in place.
            self.watch.judge(before, confinement.inspect(), token, goes_on=confinement.has_processes)
            confinement.notes += self.watch.take_notes()

    @contextlib.contextmanager
    def waiting_for(self, confinement: Confinement, token: CancelToken) -> Iterator[None]:
        with confinement.container.asking(functools.partial(self._may_reach, token)):
            yield
        confinement.inspect()
        self.watch.settle(token)
        confinement.notes += self.watch.take_notes()

    def leaving(self, token: CancelToken) -> contextlib.AbstractContextManager[None]:
        return self.watch.excusing(token)

    def _may_reach(self, token: CancelToken, host: Host) -> bool:
        question = f"Let commands reach {host} for the rest of this session?"
        return self._confirm(Label(question, "fetch"), token)


class _CopySandbox(Sandbox):
    """A sandbox that shows a copy at the real path. The real folders show through only under its layers."""

    def __init__(
        self, session: Sandbox, copy: CopyMounts, tmp: Path, view: Callable[[Guards], list[Mount]]
    ) -> None:
        super().__init__(session.bwrap, session.bans, session.hosts, session.views, tmp)
        self._mounts, self._copy, self._layered = view, copy.folder, [layer.path for layer in copy.layers]
        self._real = session.views.workspace.cwd
        self._writable = [self._real]

    def visible(self, guards: Guards) -> Guards:
        def is_shown(path: Path) -> bool:
            return self._real not in path.parents or any(map(path.is_relative_to, self._layered))

        return {path: guard for path, guard in guards.items() if is_shown(Path(path))}

    def setting(self, cwd: Path, env: Mapping[str, str], proxy_port: int) -> tuple[Path, dict[str, str]]:
        # Anvil may be running in a Git hook, whose variables name the user's repository.
        own = {name: value for name, value in env.items() if not _NAMING_A_REPOSITORY.fullmatch(name)}
        cwd = cwd if cwd.is_relative_to(self.tmp) else self._real / cwd.relative_to(self._copy)
        return super().setting(cwd, own, proxy_port)

    def _mounted(self, guards: Guards) -> Guards:
        return {path: guard for path, guard in guards.items() if Ban.READ in guard.ban}

    def _view(self, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        return self._mounts(guards)

    def _discarding(self, view: list[Mount], token: CancelToken, stack: contextlib.ExitStack) -> list[Mount]:
        """Without overlays, give the command duplicates of the writable folders.

        They are copied inside a sandbox, since a lane's process could swap a folder for a symlink meanwhile.
        """
        if self.bwrap.has_overlays:
            return discarding(view)
        failure = "The lane's files could not be copied for this command"
        try:
            folder = Path(tempfile.mkdtemp(prefix="duplicates-", dir=self.tmp.parent))
        except OSError as error:
            raise ToolError(f"{failure}: {error.strerror}.") from None
        stack.callback(remove, folder)
        written = {mount: str(number) for number, mount in enumerate(view) if mount.kind == "write"}
        sources = [Mount("read", Path("/run/from", name), mount.sources) for mount, name in written.items()]
        mounts = [*discarding(view, False), *sources, Mount("write", Path("/run/to"), (folder,))]
        cp = shutil.which("cp", path="/usr/bin:/bin") or shutil.which("cp") or "cp"
        argv = [cp, "-a", *(str(mount.path) for mount in sources), "/run/to"]
        with contextlib.closing(Container(self.bwrap, mounts, token)) as container:
            runner, start = self.views.workspace.runner, functools.partial(Job, container.control)
            done = runner.run(argv, cwd=Path("/"), token=token, timeout=_COPY_SECS, env={}, start=start)
        if done.code != 0:
            raise ToolError(f"{failure}: {done.last_error_line}")
        return [Mount("write", m.path, (folder / written[m],)) if m in written else m for m in view]


@contextlib.contextmanager
def _needing_a_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_start(escape(str(error)), "It needs room in Anvil's cache and data folders.") from None


def obstacle(output: str, *, may_leave: bool) -> str | None:
    """Guess from a failed command's output whether the sandbox blocked it, since only the command is told."""
    printed = output.lower()
    limits = [limit for limit, signs in _SIGNS.items() if any(sign in printed for sign in signs.split(", "))]
    if not limits:
        return None
    advice = " If the command must do that, set outside_sandbox." if may_leave else ""
    return f"The sandbox probably blocked something: it {'; it '.join(limits)}.{advice}"
