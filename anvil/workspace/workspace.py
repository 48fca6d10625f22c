"""Where a session's tools may read and write, and how the policy sees the disk when it judges a command."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.config.app_dirs import git_root
from anvil.core.errors import DeniedError, ToolError
from anvil.core.held import is_held, unheld
from anvil.core.redaction import NO_KEYS, Redactor
from anvil.file_names import escape, unescape
from anvil.permissions.rules import NO_RULES, PathPatterns
from anvil.processes.runner import ProcessRunner
from anvil.workspace.kept_outputs import KeptOutputs

if TYPE_CHECKING:
    from anvil.permissions.command_judge import Repository
    from anvil.permissions.shell_parser import Word

FOLDERS = (".git", ".claude", ".agents", ".ssh", ".husky", ".githooks", ".lefthook", ".devcontainer", ".idea")
_FILES = """
    .mcp.json .claude.json .envrc .mise.toml mise.toml .gitconfig .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs
    .pre-commit-config.yaml .pre-commit-config.yml .overcommit.yml .huskyrc .huskyrc.json .huskyrc.js
    lefthook.yml lefthook.yaml .lefthook.yml .lefthook.yaml lefthook-local.yml .simple-git-hooks.json
    .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .kshrc .cshrc .tcshrc .login
    .zshrc .zshenv .zprofile .zlogin .zlogout .xinitrc .xprofile .vimrc .exrc .nvim.lua
    .dir-locals.el .gdbinit
    .vscode/tasks.json .vscode/launch.json .vscode/settings.json .vscode/mcp.json
    .zed/tasks.json .zed/settings.json .cursor/mcp.json .cursor/hooks.json .cargo/config.toml .cargo/config
    .config/fish .config/git .config/direnv .config/autostart .config/systemd library/launchagents
"""
PATHS = (*FOLDERS, *_FILES.split())  # In lower case. Each counts at any depth, with all that is below it.
_KNOWN = frozenset(PATHS)
_LINK_PLACES = ("*", "agents/*", "hooks/*", "skills/*", "skills/*/SKILL.md")  # Inside a protected folder.
_LONGEST_PATH = 4096
_MOST_MATCHES = 1000  # Of a wildcard in a command.


class Workspace:
    """The folders that one session or worktree lane works in, and the runner of its commands.

    Commands get ``environ``. ``additional`` folders are as open as ``cwd``, ``readable`` ones cannot be
    changed, and ``private`` files and folders, Anvil's own, are out of reach wherever they lie. Of those,
    only ``outputs`` and patches can be read. ``redact`` knows the secrets.
    """

    def __init__(
        self,
        cwd: Path,
        *,
        environ: Mapping[str, str],
        additional: Sequence[Path] = (),
        readable: Sequence[Path] = (),
        private: Sequence[Path] = (),
        outputs: KeptOutputs | None = None,
        redact: Redactor = NO_KEYS,
    ) -> None:
        self.cwd = _real(cwd)
        self.shown_cwd = self.cwd  # As its commands see it.
        self.root = git_root(self.cwd) or self.cwd
        self.environ = environ
        self.command_environ = environ  # With what hooks have set for commands.
        self.tmp: Path | None = None  # The folder that confined commands know as /tmp. Tools see it so too.
        self.approved: set[Path] = set()  # What Anvil itself has written, for the sandbox to accept.
        self.additional = tuple(map(_real, additional))
        self.private = tuple(map(_real, private))
        self.outputs = outputs
        self.redact = redact
        self.runner = ProcessRunner(environ)
        self.rules = NO_RULES  # Set before each prompt, as are ``scripts``.
        self.scripts: frozenset[str] = frozenset()  # Those of trusted hooks and servers. They are protected.
        self.check_scripts: dict[str, str | None] = {}  # Those that the user's check names, with digests.
        self.has_undo = False
        self.patches: Path | None = None  # The folder of the session's kept changes, which can be read.
        self.mutations = 0  # Grows with each prompt, and with each call that may change something here.
        self._readable = set(map(_real, readable))

    @property
    def readable(self) -> list[Path]:
        return sorted(self._readable.copy())

    def note_mutation(self) -> None:
        self.mutations += 1

    def allow_reading(self, folder: Path) -> None:
        self._readable.add(_real(folder))

    def close(self) -> None:
        """End the processes that commands left running. Blocks for about half a second at most."""
        self.runner.background.close()

    def locate(self, path: str) -> Path:
        """A path from the model made absolute, with no I/O and no check."""
        if path.partition("/")[0] == "~" and "HOME" in self.environ:
            path = self.environ["HOME"] + path[1:]
        return self._seen_by_commands(self.cwd / path) if path.startswith("/") else self.cwd / path

    def _seen_by_commands(self, path: Path) -> Path:
        """Map ``/tmp`` to the sandbox's, except beside a folder that is itself in the host's."""
        if self.tmp is None or path.parts[1:2] != ("tmp",):
            return path
        known = (self.cwd, self.shown_cwd, self.tmp, *self.additional, *self.private, *self.readable)
        is_the_hosts = any(folder.parts[1:3] == path.parts[1:3] for folder in known)
        return path if is_the_hosts else self.tmp.joinpath(*path.parts[2:])

    def _in_tmp(self, real: Path) -> Path | None:
        """Return the name that commands have for a path in the sandbox's ``/tmp``."""
        return Path("/tmp", real.relative_to(self.tmp)) if self.tmp and _is_in(real, self.tmp) else None

    def resolve(self, path: str, *, write: bool = False) -> Path:
        """The real place of a path from the model, which need not exist. Raises ``ToolError`` if refused."""
        if len(path) > _LONGEST_PATH:
            raise ToolError(f"The path is longer than {_LONGEST_PATH} characters.")
        try:
            literal = unescape(path)
            place = self.locate(path if literal == path or os.path.lexists(self.locate(path)) else literal)
            real = _follow(self.outputs.own_copy(place) if self.outputs else place)
        except ValueError:
            raise ToolError(f"{escape(path)} holds a character that no file name can have.") from None
        except OSError as error:
            raise ToolError(f"{escape(path)}: {error.strerror}.") from None
        if self.is_private(real):
            raise DeniedError(f"{escape(path)} is among Anvil's own files, which tools cannot use.")
        if (base := self.base_of(real, write=write)) is None:
            if self.base_of(real) is not None:
                raise DeniedError(f"{escape(path)} is in a folder that can only be read.")
            raise DeniedError(
                f"{escape(path)} leads outside the workspace. Use a path relative to the working directory."
            )
        if write and not os.path.isdir(base):
            raise ToolError(f"The workspace {escape(base)} has been moved or deleted. Tell the user.")
        return real

    def spellings(self, path: str, real: Path) -> tuple[str, ...]:
        """Return the ``paths`` of an ``Intent``: a path as the model wrote it, and where it leads."""
        places = (Path(os.path.normpath(self.locate(path))), real)
        return tuple(dict.fromkeys(str(self._in_tmp(place) or place) for place in places))

    def base_of(self, real: Path, *, write: bool = False) -> Path | None:
        """The allowed folder that holds a resolved path."""
        if self._in_tmp(real):
            return self.tmp
        if own := self._readable_own(real):
            return None if write else own
        bases = (self.cwd, *self.additional, *(() if write else self.readable))
        return next((base for base in bases if _is_in(real, base)), None)

    def is_private(self, real: Path) -> bool:
        """Tell whether a path is Anvil's own. A lane's ``cwd``, inside a private folder, is not."""
        if self._readable_own(real) or self._in_tmp(real):
            return False
        return any(
            _holds(private, real) and not (private in self.cwd.parents and _is_in(real, self.cwd))
            for private in self.private
        )

    def _readable_own(self, real: Path) -> Path | None:
        """Return the folder of Anvil's that holds a path, if it is a kept output or a kept patch."""
        if self.outputs and _is_in(real, self.outputs.folder):
            return self.outputs.folder
        return self.patches if real.suffix in (".patch", ".bundle") and real.parent == self.patches else None

    def is_protected(self, path: Path) -> bool:
        """Whether a change to a path could run code or steer an agent, by its name or through a symlink."""
        real = _real(path)
        if any(_holds(_real(Path(script)), real) for script in self.scripts):
            return True
        top = self.root if _is_in(real, self.root) else self.base_of(real) or self.root
        for spelling in (Path(os.path.normpath(path)), real):
            below = spelling.relative_to(top) if _is_in(spelling, top) else spelling
            # An additional directory may itself be, or lie in, a protected folder.
            parts = below.parts if top == self.root else (top.name, *below.parts)
            if is_protected_name(parts):
                return True
        folders = {self.cwd, *self.cwd.parents, *real.parents}
        near = (folder for folder in folders if _is_in(folder, self.root) or self.base_of(folder))
        return any(_holds(_real(link), real) for folder in near for link in _protected_links(folder))

    def enters_snapshots(self, real: Path) -> bool:
        """Tell whether undo, where it is on, keeps what an edit of this path replaces."""
        base = None if self._in_tmp(real) else self.base_of(real)
        return base is not None and ".git" not in real.relative_to(base).parts and not is_held(str(real))

    def caution(self, paths: Iterable[Path]) -> str:
        """Say why a change to these resolved paths must ask in every mode, or return no text."""
        if script := next((path for path in paths if str(path) in self.check_scripts), None):
            name = self.show(script)
            return f"{name} is the check's own script. Only the allow rule Edit({name}) lifts its protection."
        return ""

    def note_approved(self, paths: Iterable[Path]) -> None:
        """Accept the present content of any of the check's scripts among these paths."""
        paths = list(paths)
        self.approved.update(paths if self.tmp else ())
        for path in self.check_scripts.keys() & map(str, paths):
            from anvil.permissions.trust import script_digest

            self.check_scripts[path] = script_digest(path)

    def protected_links(self) -> list[Path]:
        """The symlinks among and inside protected paths. What they lead to is protected too."""
        folders = {self.root, self.cwd, *self.additional}
        return [link for folder in folders for link in _protected_links(folder)]

    def hidden(self, target: Path | None = None) -> PathPatterns:
        """What a search, a listing or a diff must leave out: all that a rule denies or would ask about.

        The user has already been asked about a rule that covers ``target``, the call's own resolved path.
        """
        deny, ask = self.rules.deny.reads, self.rules.ask.reads
        if not ask:
            return deny
        asked = {each.rule for each in ask.patterns if target and PathPatterns([each]).match(str(target))}
        return PathPatterns([*deny.patterns, *(each for each in ask.patterns if each.rule not in asked)])

    def show(self, real: Path) -> str:
        """A resolved path as the model should write it."""
        return escape(real.relative_to(self.cwd) if _is_in(real, self.cwd) else self._in_tmp(real) or real)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_in(path: Path, folder: Path) -> bool:
    """Do what ``is_relative_to`` does, which is slow enough to show in every read."""
    return path.parts[: len(folder.parts)] == folder.parts


def _follow(path: Path) -> Path:
    with contextlib.suppress(OSError):
        return Path(os.path.realpath(path, strict=True))
    real = _real(path)
    # At a loop, realpath gives up and handles the rest as text, which can leave a symlink in the result.
    if any(map(os.path.islink, (real, *real.parents))):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    return real


def _holds(folder: Path, path: Path) -> bool:
    """Whether a path is, or may turn out to be, in a folder on a file system that ignores letter case."""
    parts = path.parts[: len(folder.parts)]
    if "/".join(parts).casefold() != "/".join(folder.parts).casefold():
        return False
    start = Path(*parts)
    try:
        return start.samefile(folder)
    except OSError:
        return not (os.path.exists(start) or os.path.exists(folder))


def _protected_links(folder: Path) -> Iterator[Path]:
    # One call a name: a listing costs less in most folders, but far more in a huge one.
    names = [name for name in PATHS if os.access(f"{folder}/{name}", os.F_OK, follow_symlinks=False)]
    for protected in map(folder.joinpath, names):
        places = _LINK_PLACES if protected.name in FOLDERS else ()
        inside = (found for place in places for found in protected.glob(place))
        yield from filter(os.path.islink, (protected, *inside))


def is_protected_name(parts: Sequence[str]) -> bool:
    """Tell whether a path is protected by name. ``HEAD`` is, since it makes its folder a Git repository."""
    parts = list(map(unheld, parts))
    names = [part.casefold() for part in parts]
    pairs = map("/".join, itertools.pairwise(names))
    if not names or not _KNOWN.isdisjoint((*names, *pairs)):
        return bool(names)
    return parts[-1] == "HEAD" or names[-1].endswith(".code-workspace")


class DiskView:
    """Implements ``Disk`` for a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def places(self, folder: str, name: Word) -> list[str]:
        home = self._workspace.environ.get("HOME", "~")
        start = re.match(r"(?:~|\$HOME|\$\{HOME\}|(\$PWD|\$\{PWD\}))(?=/|$)", name.value)
        path = (folder if start[1] else home) + name.value[start.end() :] if start else name.value
        if "\0" in path or len(path) > _LONGEST_PATH:
            return []
        paths = [path]
        if re.search(r"[*?\[]", path) and path.count("*/") < 3:  # More could take long to list.
            import glob

            paths += itertools.islice(glob.iglob(path, root_dir=folder), _MOST_MATCHES)
        joined = [os.path.join(folder, each) for each in paths]
        return list(dict.fromkeys([*map(os.path.normpath, joined), *map(os.path.realpath, joined)]))

    def is_open(self, path: str, *, write: bool) -> bool:
        try:
            real = self._workspace.resolve(path, write=True)
        except ToolError:
            return False
        if (tmp := self._workspace.tmp) and real.is_relative_to(tmp):  # The command may get the host's.
            return False
        return not (write and self._workspace.is_protected(Path(path)))

    def repository(self, folder: str) -> Repository:
        place, bases = folder, (self._workspace.cwd, *self._workspace.additional)
        while not os.path.lexists(f"{place}/.git"):
            if os.path.isfile(f"{place}/HEAD") or os.path.islink(f"{place}/HEAD"):
                return "planted"
            if place == (place := os.path.dirname(place)):
                return "inside"
        if not any(f"{base}/".startswith(f"{place.rstrip('/')}/") for base in bases):
            return "nested"
        return "top" if place == folder else "inside"
