"""What the store knows of a session besides its records."""

from __future__ import annotations

from datetime import datetime

import msgspec

from anvil.core.tool import PermissionMode


class SessionInfo(msgspec.Struct, frozen=True):
    """A stored session. ``title`` is the start of its first prompt."""

    id: str
    cwd: str
    title: str | None
    updated_at: datetime
    additional_directories: tuple[str, ...] = ()


def unknown(session: str) -> str:
    return f"No stored session has the id {session!r:.100}."


class Choices(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user chose while the session was open. Part of the stored format."""

    permission_mode: PermissionMode | None = None
    model: str | None = None
    reasoning_effort: str | None = None
