"""What the commands of one session may not read or write, by the defaults, the settings and the rules."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held, unheld
from anvil.permissions.path_patterns import PathPatterns
from anvil.sandbox.guards import Ban, GuardFinder, Guards, guard_at
from anvil.sandbox.planted import learn_secrets
from anvil.sandbox.secrets import secret_places
from anvil.workspace.git import Git
from anvil.workspace.ignored import wholly_ignored
from anvil.workspace.protected import PATHS, is_protected_name
from anvil.workspace.workspace import Workspace

_NONE, _BOTH = Ban(0), Ban.READ | Ban.WRITE


class Bans:
    """Any thread may use it. A path that a rule would ask about is banned too, since a mount cannot ask."""

    def __init__(self, workspace: Workspace, write: Sequence[Path], hide: Sequence[Path]) -> None:
        self._workspace = workspace
        self.redact = workspace.redact
        self._write = write
        secrets = [place for place in secret_places(workspace.environ) if place not in write]
        self._always = {os.path.realpath(path) for path in (*secrets, *workspace.private, *hide)}
        self._lock = threading.Lock()
        self._finder: GuardFinder | None = None
        self._reads = self._edits = PathPatterns()
        self._fixed: dict[str, Ban] = {}
        self._learned: Guards = {}

    def current(self, token: CancelToken) -> Guards:
        """Every banned path that exists. Raises ``CancelledError``."""
        while not self._lock.acquire(timeout=0.05):
            token.raise_if_cancelled()
        try:
            found = self._finder_for_the_rules(token).refresh(token)
            if self._reads:  # Git's history may still show such a file.
                news = (path for path, guard in found.items() if self._learned.get(path) != guard)
                learn_secrets(filter(self._reads.match, news), self.redact)
                self._learned = found
            # Hooks run them.
            scripts = {os.path.realpath(path): Ban.WRITE for path in self._workspace.scripts}
            bans = {path: ban for path, ban in scripts.items() if path not in found} | self._fixed
            fixed = {path: guard for path, ban in bans.items() if (guard := guard_at(path, ban))}
        finally:
            self._lock.release()
        guards = found | fixed
        for path, guard in list(guards.items()):  # A mount goes on what a symlink leads to.
            if guard.link is not None and (target := guard_at(real := os.path.realpath(path), guard.ban)):
                guards.setdefault(real, replace(target, through=path))
        return guards

    def _ban_of(self, path: str, is_folder: bool) -> Ban:
        if unheld(path) in self._always:
            return _BOTH
        if is_held(path):
            return Ban.WRITE | self._ban_of(unheld(path), is_folder)
        names = path.rsplit("/", 2)[-2:]
        is_protected = is_protected_name(names) and (names[0] not in PATHS or is_protected_name(names[1:]))
        ban = Ban.WRITE if is_protected else _NONE
        spellings = (path, f"{path}/\x01") if is_folder else (path,)  # A rule may cover all that is in it.
        if self._reads.match_any(spellings):
            ban |= Ban.READ
        return ban | Ban.WRITE if self._edits.match_any(spellings) else ban

    def _finder_for_the_rules(self, token: CancelToken) -> GuardFinder:
        workspace, rules = self._workspace, self._workspace.rules
        reads = (*rules.deny.reads.patterns, *rules.ask.reads.patterns)
        edits = (*rules.deny.edits.patterns, *rules.ask.edits.patterns)
        if self._finder and (reads, edits) == (self._reads.patterns, self._edits.patterns):
            return self._finder
        self._finder, self._reads, self._edits = None, PathPatterns(reads), PathPatterns(edits)
        deep = [str(folder) for folder in (workspace.cwd, *workspace.additional)]
        shallow = list(map(str, self._write))
        finder = GuardFinder(deep, shallow, self._ban_of, self._ignored, searches_ignored=bool(reads))
        self._fixed = dict.fromkeys(map(str, workspace.protected_links()), Ban.WRITE)
        self._fixed |= {folder: ban for folder in deep if (ban := self._ban_of_top(folder))}
        for start, depth in self._starts():
            if Ban.READ in (ban := self._ban_of(start, os.path.isdir(start) or depth > 0)):
                self._fixed[start] = ban
            elif depth and not any(Path(start).is_relative_to(folder) for folder in deep):
                finder.search([start], token, depth)
        self._fixed |= dict.fromkeys(self._always, _BOTH)
        self._finder = finder
        return finder

    def _ban_of_top(self, folder: str) -> Ban:
        is_banned = self._edits.match(f"{folder}/\x01") or self._workspace.is_protected(Path(folder))
        return Ban.WRITE if is_banned else _NONE

    def _starts(self) -> Iterator[tuple[str, float]]:
        """For each rule about reading: its path up to the first wildcard, and how deep it reaches there."""
        for pattern in self._reads.patterns:
            names = pattern.glob.split("/") if pattern.glob else []
            plain = next((n for n, name in enumerate(names) if re.search(r"[*?\[{\\]", name)), len(names))
            depth = math.inf if "**" in pattern.glob else len(names) - plain
            yield str(Path(pattern.folder, *names[:plain])), depth

    def _ignored(self, folders: list[str], token: CancelToken) -> list[str]:
        root = self._workspace.root
        inside = [folder for folder in folders if folder.startswith(f"{root}/")]
        if inside and os.path.lexists(root / ".git"):
            with contextlib.suppress(ToolError):  # Without Git's help, every folder is watched.
                return wholly_ignored(Git(root, self._workspace.runner, token), inside)
        return []
