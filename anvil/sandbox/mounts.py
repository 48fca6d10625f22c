"""A sandbox's view of the file system, as a list of mounts, and those as bubblewrap's arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.file_names import escape

MAX_MOUNTS = 1000

_TMP = Path("/tmp")


class Mount(Value, frozen=True):
    """What a command finds at ``path``. ``sources`` are on the host, and hold no symlink.

    An ``overlay`` shows its sources, the last on top. It sends writes to the folder ``upper`` or, without
    one, to memory. ``empty`` is a new folder in memory, and ``hidden`` cannot be opened.
    """

    kind: Literal["read", "write", "overlay", "empty", "hidden"]
    path: Path
    sources: tuple[Path, ...] = ()
    upper: Path | None = None


def in_place(kind: Literal["read", "write", "overlay"], path: Path) -> Mount:
    return Mount(kind, path, (path,))


def overlay_or_read(folder: Path, points: Sequence[Path], upper: Path | None = None) -> Mount:
    if holds_a_mount(folder, points):
        return in_place("read", folder)
    return Mount("overlay", folder, (folder,), upper)


def is_in(path: Path, folders: Sequence[Path]) -> bool:
    return any(path.parts[: len(folder.parts)] == folder.parts for folder in folders)


def holds_a_mount(folder: Path, points: Iterable[Path]) -> bool:
    """Tell whether a mount point lies below a folder. The kernel refuses to overlay such a folder."""
    return any(folder in point.parents for point in points)


def mount_points() -> list[Path]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), field) for field in fields)
    return [Path(os.fsdecode(field)) for field in unescaped]


def arguments(mounts: Sequence[Mount], has_overlays: bool) -> list[str]:
    """Return bubblewrap's arguments. Of two mounts at one path the later wins. All else is read-only."""
    if not has_overlays:  # The content is the same, but writes fail.
        mounts = [Mount("read", m.path, m.sources[:1]) if m.kind == "overlay" else m for m in mounts]
    placed = _placed(mounts)
    if len(placed) > MAX_MOUNTS:
        raise ToolError(
            f"The sandbox would need {len(placed):,} mounts, and takes {MAX_MOUNTS:,}. Each ignored folder "
            "and each protected or hidden path is one, so ignore or hide a folder above them instead."
        )
    words = ["--ro-bind", "/", "/"]
    for folder in _pinned(placed):
        words += ["--ro-bind", str(folder), str(folder)]
    words += ["--dev", "/dev", "--proc", "/proc"]
    on_the_way = {parent for path in placed for parent in path.parents}
    for mount in placed.values():
        words += _words(mount, mount.path in on_the_way)
    for mount in placed.values():
        if mount.kind == "hidden" and mount.path.is_dir():
            words += ["--remount-ro", str(mount.path)]
    return words


def _placed(mounts: Sequence[Mount]) -> dict[Path, Mount]:
    """Order mounts from the top down. One that hides a missing path is dropped, as it would leave a file."""
    placed: dict[Path, Mount] = {}
    for mount in sorted(mounts, key=lambda mount: len(mount.path.parts)):
        above = _above(mount.path, placed)
        if mount.kind == "hidden":
            cover = placed.get(mount.path, above) or in_place("read", Path("/"))
            if not any(os.path.exists(top / mount.path.relative_to(cover.path)) for top in cover.sources):
                continue
        elif above and above.path == _TMP and above.sources and mount.path.parent != _TMP:
            # Commands write /tmp, so they could put a symlink on the way to a later sandbox's mount.
            top = Path(*mount.path.parts[:3])
            placed[top] = Mount("empty", top)
        placed[mount.path] = mount
    return placed


def _above(path: Path, placed: dict[Path, Mount]) -> Mount | None:
    return next((placed[parent] for parent in path.parents if parent in placed), None)


def _pinned(placed: dict[Path, Mount]) -> list[Path]:
    """Find the folders on the way to a guarded path, which a rename would hide from the next sandbox.

    A mount point cannot be renamed, even while another mount covers it.
    """
    folders = set[Path]()
    for path in placed:
        if (above := _above(path, placed)) and above == in_place("write", above.path):
            folders.update(parent for parent in path.parents if above.path in parent.parents)
    return sorted(folders)


def _words(mount: Mount, is_on_the_way: bool) -> Iterator[str]:
    match mount:
        case Mount(kind="read" | "write"):
            yield from ("--bind" if mount.kind == "write" else "--ro-bind", str(mount.sources[0]))
        case Mount(kind="overlay", upper=upper):
            for source in mount.sources:
                yield from ("--overlay-src", str(source))
            yield from ("--overlay", str(upper), str(work_folder(upper))) if upper else ("--tmp-overlay",)
        case Mount(kind="empty"):
            yield "--tmpfs"
        case _ if mount.path.is_dir():
            yield from ("--perms", "0111" if is_on_the_way else "0000", "--tmpfs")
        case _:  # A device cannot be opened on a bind mount.
            yield from ("--ro-bind", os.devnull)
    yield str(mount.path)


def work_folder(upper: Path) -> Path:
    """Name the empty folder that an overlay needs beside its upper one."""
    return upper.with_name(f"{upper.name}.work")


def discarding(mounts: Sequence[Mount], has_overlays: bool = True) -> list[Mount]:
    """Return the same view for a read-only command, whose writes succeed and reach nothing."""
    view, points = [], mount_points() if has_overlays else []
    for mount in mounts:
        if mount.kind == "write" and holds_a_mount(mount.sources[0], points):
            raise ToolError(
                f"{escape(mount.path)} holds a mount point, so the sandbox cannot throw its writes away. "
                "Run the command without read_only."
            )
        if mount.path == _TMP and not has_overlays:  # Few programs run without a /tmp that they can write.
            mount = Mount("empty", _TMP)
        elif mount.kind == "write" or mount.upper:
            mount = Mount("overlay", mount.path, (*mount.sources, *filter(None, [mount.upper])))
        view.append(mount)
    return view
