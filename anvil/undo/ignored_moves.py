"""Follows the ignored files that a command moved, as it does by renaming their folder.

Without that, an undo would leave such a file behind or, if no rule ignores its new name, delete it as new.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from anvil.undo.baseline import Scan, identity_of
from anvil.undo.changes import Change, Keep, State, has_content, state_at


def moves_of_ignored(before: Scan, after: Scan, seen: Sequence[Change], keep: Keep) -> Iterator[Change]:
    """What is missing from the changes that were ``seen`` between two scans."""
    gone = {
        identity: path
        for path, identity in before.skipped.items()
        if identity and path not in after.skipped and not os.path.lexists(path) and path[-5:] != "/.git"
    }
    if not gone:
        return
    arrived = {change.path: change.after for change in seen if change.after}
    for path in sorted(arrived.keys() | (after.skipped.keys() - before.skipped.keys())):
        if not (identity := identity_of(path)) or not (source := gone.pop(identity, None)):
            continue
        if path in arrived:
            inside = (each for each in arrived if f"{each}/".startswith(f"{path}/"))
            yield from (Change(source + each[len(path) :], arrived[each], None, False) for each in inside)
        elif has_content(state := state_at(path, keep)):
            yield from (Change(source, state, None, False), Change(path, None, state, False))
        else:  # A whole ignored folder may be of any size, so it is only named.
            yield Change(path, None, State("unkept"), False)
