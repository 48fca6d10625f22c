"""Deals with guarded paths that changed during a command, while no mount could guard them.

A mount guards only a path that exists, and falls off when someone saves that file by renaming another.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from anvil.core.held import held_name, is_held
from anvil.core.redaction import Redactor, secrets_in
from anvil.core.results import listed
from anvil.file_names import escape
from anvil.sandbox.guards import Ban, Guards

MAX_NAMED = 20
MAX_LEARNED_BYTES = 1 << 16


def exposed(before: Guards, after: Guards, redact: Redactor) -> list[str]:
    """List the hidden paths that were open to commands. Their secrets are redacted from now on.

    That keeps a copy, which a command may have made, from showing them to a model later.
    """
    paths = [
        path
        for path, guard in after.items()
        if Ban.READ in guard.ban and guard.link is None and before.get(path) != guard
    ]
    learn_secrets(paths, redact)
    return sorted(paths)


def learn_secrets(paths: Iterable[str], redact: Redactor) -> None:
    """Redact the secret settings in these files, and each line that is one long word, as a key's are."""
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read(MAX_LEARNED_BYTES)
            settings = re.findall(
                r"""(?m)^\W*(?:export )?([\w.-]+)["']? *[=:] *["']?(.*?)["']?,?\s*$""", text
            )
            redact.learn([*secrets_in(dict(settings)), *re.findall(r"(?m)^[\w+/-]{16,}=*$", text)])


def hold_planted(
    before: Guards, after: Guards, places: Sequence[Path], is_the_users: Callable[[list[Path]], bool]
) -> list[str]:
    """Hold each protected path that is new or replaced, unless the user vouches for it. Returns notes."""
    planted: dict[Path, str | None] = {}  # Each with the target of the symlink that stood there.
    for path in sorted({*after, *(path for path, guard in before.items() if guard.link is not None)}):
        was, now = before.get(path), after.get(path)
        if not (guard := was or now) or Ban.WRITE not in guard.ban or is_held(path):
            continue
        if guard.through and before.get(guard.through) != after.get(guard.through):
            continue  # It has a ban only because a new symlink leads to it.
        is_new = (
            was is None or now is None or was.link != now.link or (not was.link and was.inode != now.inode)
        )
        if is_new and any(place in Path(path).parents for place in places):
            planted[Path(path)] = was.link if was else None
    if planted and is_the_users(list(planted)):
        return [
            f"The user kept {listed(list(map(escape, planted)), MAX_NAMED)}, which commands cannot change."
        ]
    return [note for path, link in planted.items() for note in _hold(path, link)]


def _hold(path: Path, link: str | None) -> list[str]:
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
