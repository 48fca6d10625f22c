"""Deals with guarded paths that changed while a command ran, and no mount could guard them.

A mount guards only a path that exists, and falls off when someone saves that file by renaming another.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.held import held_name, is_held
from anvil.core.results import listed
from anvil.core.tool import Confirm, Label
from anvil.file_names import escape
from anvil.sandbox.bans import Ban, Bans, Guards

logger = logging.getLogger("anvil")

MAX_NAMED = 20


class Watch:
    """Looks for new protected paths in ``places``: after a command, and later while its processes live on."""

    def __init__(self, bans: Bans, places: Sequence[Path], confirm: Confirm) -> None:
        self._workspace, self._bans, self._places, self._confirm = bans.workspace, bans, places, confirm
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
