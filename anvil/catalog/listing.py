"""Lists agents or skills for a model, within a budget."""

from __future__ import annotations

from collections.abc import Sequence

_CUT = b"..."
_SHORTEST_USEFUL = 12


def describe(items: Sequence[tuple[str, str]], budget: int) -> str:
    """A ``- name: description`` line for each item, in at most ``budget`` bytes unless the names need more.

    Short descriptions stay whole, and the long ones share the rest equally.
    """
    tails = [f": {' '.join(description.split())}".encode() for _, description in items]
    room = budget - sum(len(f"- {name}\n".encode()) for name, _ in items)
    share = _fair_share(sorted(map(len, tails)), room)
    return "\n".join(f"- {name}{_shorten(tail, share)}" for (name, _), tail in zip(items, tails, strict=True))


def _fair_share(ascending: list[int], room: int) -> int:
    for index, size in enumerate(ascending):
        share = room // (len(ascending) - index)
        if size > share:
            return share
        room -= size
    return max(ascending, default=0)


def _shorten(tail: bytes, size: int) -> str:
    if len(tail) <= size:
        return tail.decode()
    if size < _SHORTEST_USEFUL:
        return ""
    return (tail[: size - len(_CUT)].rstrip() + _CUT).decode(errors="ignore")
