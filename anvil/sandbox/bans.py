"""Finds the paths that a session's commands may not read or write, and deals with those that newly appear.

A mount guards only what exists, and only until the host replaces it. So before and after each command, the
folders whose entries have changed are listed again. That costs one ``lstat`` for each folder.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import logging
import math
import os
import re
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.config.app_dirs import home_folder
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import held_name, is_held, unheld
from anvil.core.redaction import secrets_in
from anvil.core.results import listed
from anvil.core.tool import Confirm, Label
from anvil.core.values import Value
from anvil.file_names import escape
from anvil.locks import acquired
from anvil.permissions.rules import PathPatterns
from anvil.workspace.git import Git, wholly_ignored
from anvil.workspace.workspace import PATHS, Workspace, is_protected_name

logger = logging.getLogger("anvil")

MAX_LEARNED_BYTES = 1 << 16
MAX_NAMED = 20

_IN_HOME = """
    .ssh .gnupg .netrc .git-credentials .pgpass .my.cnf .password-store .pki .vault-token
    .aws .azure .kube .docker .oci .terraform.d/credentials.tfrc.json .s3cfg .boto
    .npmrc .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml
    .gradle/gradle.properties .huggingface/token .kaggle .claude.json .claude/.credentials.json .codex .gemini
    .mozilla .thunderbird
"""
_IN_XDG_FOLDERS = {
    ("XDG_CONFIG_HOME", ".config"): """
        gh hub glab-cli git/credentials gcloud doctl rclone sops op github-copilot containers/auth.json
        pypoetry/auth.toml google-chrome chromium BraveSoftware microsoft-edge
    """,
    ("XDG_DATA_HOME", ".local/share"): "keyrings kwalletd python_keyring uv/credentials",
    ("XDG_CACHE_HOME", ".cache"): "huggingface/token huggingface/stored_tokens",
}
_OF_THE_SYSTEM = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private"
_NAMING_A_FILE = """
    GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE KUBECONFIG
    GNUPGHOME DOCKER_CONFIG GH_CONFIG_DIR NETRC PGPASSFILE HF_TOKEN_PATH
"""
_SETTING = r"""(?m)^\W*(?:export )?([\w.-]+)["']? *[=:] *["']?(.*?)["']?,?\s*$"""
_CLOCK_TICK_NS = 20_000_000  # A folder could change again this soon, and keep its time.
_NOT_FILES = ("/proc", "/sys", "/dev", "/run")


class Ban(enum.Flag):
    """What a command may not do with a path."""

    NONE = 0
    READ = enum.auto()
    WRITE = enum.auto()
    BOTH = READ | WRITE


class Guard(Value, frozen=True):
    """A file, folder or symlink that has a ban: its own, or that of the symlink ``through``."""

    ban: Ban
    inode: int
    link: str | None = None
    through: str | None = None
    changed: int = 0  # The change time of a hidden file, since a second save may reuse the first one's inode.


Guards = dict[str, Guard]


def mountable(guards: Guards, ban: Ban) -> set[str]:
    """Return the paths that have this ban, except symlinks, which cannot be mounted on."""
    return {path for path, guard in guards.items() if ban in guard.ban and guard.link is None}


def home_in(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or home_folder() or "/")


def secret_places(environ: Mapping[str, str]) -> list[Path]:
    """Return the usual places of keys, whether or not they exist."""
    home = home_in(environ)
    places = [home / name for name in _IN_HOME.split()]
    for (variable, usual), names in _IN_XDG_FOLDERS.items():
        places += [Path(environ.get(variable) or home / usual, name) for name in names.split()]
    named = (name for variable in _NAMING_A_FILE.split() for name in environ.get(variable, "").split(":"))
    return places + [Path(name) for name in (*_OF_THE_SYSTEM.split(), *named) if name.startswith("/")]


class Bans:
    """What the commands of one session may not read or write. Any thread may use it.

    A path that a rule would ask about is banned too, since a mount cannot ask.
    """

    def __init__(self, workspace: Workspace, write: Sequence[Path], hide: Sequence[Path]) -> None:
        self.workspace, self._write = workspace, write
        self.reads = self._edits = PathPatterns()
        secrets = [place for place in secret_places(workspace.environ) if place not in write]
        self._always = {os.path.realpath(path) for path in (*secrets, *workspace.private, *hide)}
        self._lock = threading.Lock()
        self._finder: _Finder | None = None
        self._fixed: dict[str, Ban] = {}  # The bans on paths that are known without a search.
        self._learned: Guards = {}

    def current(self, token: CancelToken) -> Guards:
        """Return every banned path that exists. Raises ``CancelledError``."""
        with acquired(self._lock, token):
            found = self._finder_for_the_rules(token).refresh(token)
            if self.reads:  # Git's history may still show such a file.
                news = (path for path, guard in found.items() if self._learned.get(path) != guard)
                self._learn_secrets(filter(self.reads.match, news))
                self._learned = found
            scripts = map(os.path.realpath, self.workspace.scripts)  # Hooks run them.
            guards = found | _guards({path: Ban.WRITE for path in scripts if path not in found} | self._fixed)
        for path, guard in list(guards.items()):  # A mount goes on what a symlink leads to.
            if guard.link is not None and (target := _guard_at(real := os.path.realpath(path), guard.ban)):
                guards.setdefault(real, replace(target, through=path))
        return guards

    def exposed(self, before: Guards, after: Guards) -> list[str]:
        """List the hidden paths that were open to commands. Their secrets are redacted from now on.

        That keeps a copy, which a command may have made, from showing them to a model later.
        """
        paths = sorted(path for path in mountable(after, Ban.READ) if before.get(path) != after[path])
        self._learn_secrets(paths)
        return paths

    def ban_of(self, path: str, is_folder: bool) -> Ban:
        if unheld(path) in self._always:
            return Ban.BOTH
        if is_held(path):
            return Ban.WRITE | self.ban_of(unheld(path), is_folder)
        names = path.rsplit("/", 2)[-2:]
        is_protected = is_protected_name(names) and (names[0] not in PATHS or is_protected_name(names[1:]))
        spellings = (path, f"{path}/\x01") if is_folder else (path,)  # A rule may cover all that is in it.
        ban = Ban.WRITE if is_protected or self._edits.match_any(spellings) else Ban.NONE
        return ban | Ban.READ if self.reads.match_any(spellings) else ban

    def _finder_for_the_rules(self, token: CancelToken) -> _Finder:
        workspace, rules = self.workspace, self.workspace.rules
        reads = (*rules.deny.reads.patterns, *rules.ask.reads.patterns)
        edits = (*rules.deny.edits.patterns, *rules.ask.edits.patterns)
        if self._finder and (reads, edits) == (self.reads.patterns, self._edits.patterns):
            return self._finder
        self._finder, self.reads, self._edits = None, PathPatterns(reads), PathPatterns(edits)
        deep = [str(folder) for folder in (workspace.cwd, *workspace.additional)]
        finder = _Finder(self, deep, set(map(str, self._write)))
        self._fixed = dict.fromkeys(map(str, workspace.protected_links()), Ban.WRITE)
        for folder in deep:
            if self._edits.match(f"{folder}/\x01") or workspace.is_protected(Path(folder)):
                self._fixed[folder] = Ban.WRITE
        for pattern in reads:  # Each is searched from its first wildcard, as deep as it reaches.
            names = pattern.glob.split("/") if pattern.glob else []
            plain = next((n for n, name in enumerate(names) if re.search(r"[*?\[{\\]", name)), len(names))
            start = str(Path(pattern.folder, *names[:plain]))
            depth = math.inf if "**" in pattern.glob else len(names) - plain
            if Ban.READ in (ban := self.ban_of(start, os.path.isdir(start) or depth > 0)):
                self._fixed[start] = ban
            elif depth and not any(Path(start).is_relative_to(folder) for folder in deep):
                finder.search([start], token, depth)
        self._fixed |= dict.fromkeys(self._always, Ban.BOTH)
        self._finder = finder
        return finder

    def _learn_secrets(self, paths: Iterable[str]) -> None:
        """Redact the secret settings in these files, and each line that is one long word, as a key's are."""
        for path in filter(os.path.isfile, paths):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                text = file.read(MAX_LEARNED_BYTES)
                secrets = secrets_in(dict(re.findall(_SETTING, text)))
                self.workspace.redact.learn([*secrets, *re.findall(r"(?m)^[\w+/-]{16,}=*$", text)])


class _Listing(Value, frozen=True):
    version: tuple[int, int] | None
    guards: Guards


class _Finder:
    """Watches the ``deep`` folders with all below them, and the entries of the ``shallow`` ones.

    Of a folder that Git ignores, only the entries are watched too. If there are rules about reading, the
    rest of it is searched once. One thread uses the finder at a time.
    """

    def __init__(self, bans: Bans, deep: Collection[str], shallow: set[str]) -> None:
        self._bans, self._searches_ignored = bans, bool(bans.reads)
        self._tops, self._shallow = {*deep, *shallow}, shallow - set(deep)
        self._watched = dict.fromkeys(self._tops, _Listing(None, {}))  # Each comes after its parent.
        self._new: list[str] = []
        self._unwatched: dict[str, Ban] = {}

    def refresh(self, token: CancelToken) -> Guards:
        for folder, listing in list(self._watched.items()):
            # Below a folder that has become a symlink, the same name is some other folder.
            is_reached = folder in self._tops or folder.rpartition("/")[0] in self._watched
            if is_reached and (version := _version(folder)):
                if version != listing.version:
                    token.raise_if_cancelled()
                    self._watch(folder)
            elif folder not in self._tops:
                del self._watched[folder]
                self._shallow.discard(folder)
        while self._new:  # A level at a time, so that Git is asked once for each.
            ignored = self._ignored(self._new, token)
            self._shallow.update(ignored)
            self.search(ignored if self._searches_ignored else (), token)
            level, self._new = self._new, []
            for folder in level:
                self._watch(folder)
        found = {path: guard for listing in self._watched.values() for path, guard in listing.guards.items()}
        return _guards(self._unwatched) | found

    def search(self, tops: Iterable[str], token: CancelToken, depth: float = math.inf) -> None:
        """Look once for what may not be read."""
        folders = [(top, depth) for top in tops]
        while folders:
            token.raise_if_cancelled()
            folder, depth = folders.pop()
            for path, ban, is_folder in self._entries(folder):
                if Ban.READ in ban:
                    self._unwatched[path] = ban
                elif is_folder and depth > 1 and path not in _NOT_FILES:
                    folders.append((path, depth - 1))

    def _watch(self, folder: str) -> None:
        version, guards = _version(folder), {}
        for path, ban, is_folder in self._entries(folder):
            if ban and (guard := _guard_at(path, ban)):
                guards[path] = guard
            if is_folder and not (path in self._watched or folder in self._shallow):
                self._new.append(path)
        is_settled = version and abs(time.time_ns() - version[1]) > _CLOCK_TICK_NS
        self._watched[folder] = _Listing(version if is_settled else None, guards)

    def _entries(self, folder: str) -> Iterator[tuple[str, Ban, bool]]:
        """Yield each path in a folder, its ban, and whether it is a folder that may hold more to guard."""
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                ban = self._bans.ban_of(entry.path, is_folder)
                may_hide = self._searches_ignored and ban == Ban.WRITE and entry.name != ".git"
                yield entry.path, ban, is_folder and (may_hide or not ban)

    def _ignored(self, folders: list[str], token: CancelToken) -> list[str]:
        workspace = self._bans.workspace
        inside = [folder for folder in folders if folder.startswith(f"{workspace.root}/")]
        if inside and os.path.lexists(workspace.root / ".git"):
            with contextlib.suppress(ToolError):  # Without Git's help, every folder is watched.
                return wholly_ignored(Git(workspace.root, workspace.runner, token), inside)
        return []


def _guards(bans: Mapping[str, Ban]) -> Guards:
    return {path: guard for path, ban in bans.items() if (guard := _guard_at(path, ban))}


def _guard_at(path: str, ban: Ban) -> Guard | None:
    try:
        status = os.lstat(path)
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
    except OSError:
        return None
    is_hidden_file = Ban.READ in ban and stat.S_ISREG(status.st_mode)
    return Guard(ban, status.st_ino, link, changed=status.st_ctime_ns if is_hidden_file else 0)


def _version(folder: str) -> tuple[int, int] | None:
    """Return a folder's inode and change time, which no command can set back, or None if it is no folder."""
    try:
        status = os.lstat(folder)
    except OSError:
        return None
    return (status.st_ino, status.st_ctime_ns) if stat.S_ISDIR(status.st_mode) else None


class Watch:
    """Looks for new protected paths in ``places``: after a command, and later while its processes live on."""

    def __init__(self, bans: Bans, places: Sequence[Path], confirm: Confirm) -> None:
        self._bans, self._workspace, self._places, self._confirm = bans, bans.workspace, places, confirm
        self._last: Guards | None = None  # As last judged, if processes were left running then.
        self._notes: list[str] = []

    def judge(self, before: Guards, after: Guards, token: CancelToken, *, goes_on: bool) -> Guards:
        """Hold what is new, unless the user vouches for it. Returns the guards as they are then."""
        planted = self._planted(before, after)
        paths = tuple(map(escape, planted))
        names = listed([self._workspace.show(path) for path in planted], MAX_NAMED)
        title = f"Keep {names}, which is protected and appeared during a command? Allow it if it is yours."
        if planted and self._confirm(Label(title, "edit", paths), token):
            notes = [f"The user kept {listed(paths, MAX_NAMED)}, which commands cannot change."]
        else:
            notes = [note for path, link in planted.items() for note in _hold(path, link)]
        for note in notes:
            logger.warning("%s", note)
        after = self._bans.current(CancelToken()) if notes else after
        self._notes, self._last = self._notes + notes, after if goes_on else None
        self._workspace.approved.clear()
        return after

    def settle(self, token: CancelToken) -> Guards:
        """Judge what has appeared since the last command. Returns the guards as they are then."""
        now, last = self._bans.current(token), self._last
        if last is None:
            return now
        approved = {str(at) for path in self._workspace.approved.copy() for at in (path, *path.parents)}
        # A mount keeps commands from replacing a file, so that was done from outside.
        replaced = (path for path, guard in last.items() if guard.link is None)
        innocent = {path: now[path] for path in (*approved, *replaced) if path in now}
        return self.judge(last | innocent, now, token, goes_on=True)

    def catch_up(self, token: CancelToken) -> None:
        """Judge what has appeared, but only if a process was left running."""
        if self._last is not None:
            self.settle(token)

    @contextlib.contextmanager
    def excusing(self, token: CancelToken) -> Iterator[None]:
        """Accept what an approved command makes outside the sandbox."""
        self.catch_up(token)
        try:
            yield
        finally:
            if self._last is not None:
                self._last = self._bans.current(CancelToken())

    def finish(self) -> None:
        """Look a last time, once the sandbox has stopped. Nobody can be asked any more."""
        self._confirm = lambda *_: False
        self.catch_up(CancelToken())
        self._last = None

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def _planted(self, before: Guards, after: Guards) -> dict[Path, str | None]:
        """Find the protected paths that are new or replaced, each with the target of its former symlink."""
        planted = {}
        for path in sorted({*after, *(path for path, guard in before.items() if guard.link is not None)}):
            was, now = before.get(path), after.get(path)
            if not (guard := was or now) or Ban.WRITE not in guard.ban or is_held(path):
                continue
            if guard.through and before.get(guard.through) != after.get(guard.through):
                continue  # It has a ban only because a new symlink leads to it.
            is_same = was and now and was.link == now.link and (was.link or was.inode == now.inode)
            if not is_same and any(place in Path(path).parents for place in self._places):
                planted[Path(path)] = was.link if was else None
        return planted


def _hold(path: Path, link: str | None) -> list[str]:
    """Rename a path to its held name, and put back the symlink that stood there. Returns at most one note."""
    blocked = f"The sandbox lets no command change {escape(path)}"
    try:
        folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return []
    try:
        # A process in the background could swap a folder on the way for a symlink.
        if os.readlink(opened := f"/proc/self/fd/{folder}") != str(path.parent):
            return []
        note = blocked
        if os.path.lexists(found := f"{opened}/{path.name}"):
            names = (held_name(path.name, number) for number in itertools.count(1))
            name = next(name for name in names if not os.path.lexists(f"{opened}/{name}"))
            os.rename(found, f"{opened}/{name}")
            note += f", so what appeared there was renamed to {escape(name)}"
        if link is not None:
            os.symlink(link, found)
        return [f"{note}." if link is None else f"{note}. The symlink was put back."]
    except OSError as error:
        return [f"{blocked}, but it was changed, and could not be put back: {error.strerror}."]
    finally:
        os.close(folder)
