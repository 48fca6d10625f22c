"""Makes a very small model read a file before it edits it.

Such a model guesses at ``old_string``, and once the guess is in its history it repeats it, whatever the error
says. So the guess never gets there: the reply is taken as a request to read the file.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence

import msgspec

from anvil.core.model import ModelTraits
from anvil.core.values import Entry, ModelReply, ToolCall, Turn
from anvil.tools.read import ReadFile
from anvil.tools.write import Edit, WriteFile


class _FileCall(msgspec.Struct):
    file_path: str


def reviser_for(
    traits: ModelTraits, tools: Collection[str]
) -> Callable[[ModelReply, Sequence[Entry]], ModelReply] | None:
    applies = traits.is_very_small and ReadFile.name in tools and Edit.name in tools
    return _read_first if applies else None


def _read_first(reply: ModelReply, history: Sequence[Entry]) -> ModelReply:
    """All of the reply's calls give way, since the later ones may count on the edit."""
    edited = _paths(reply.calls, Edit.name)
    if not edited or reply.stop != "end_turn":
        return reply
    earlier = [call for entry in history if isinstance(entry, Turn) for call in entry.reply.calls]
    seen = {*_paths(earlier, ReadFile.name), *_paths([*earlier, *reply.calls], WriteFile.name)}
    reads = tuple(
        ToolCall("", ReadFile.name, msgspec.json.encode(_FileCall(path)).decode())
        for path in dict.fromkeys(edited)
        if path not in seen
    )
    return msgspec.structs.replace(reply, calls=reads) if reads else reply


def _paths(calls: Sequence[ToolCall], tool: str) -> list[str]:
    paths = []
    for call in calls:
        if call.name == tool:
            try:
                paths.append(os.path.normpath(msgspec.json.decode(call.arguments, type=_FileCall).file_path))
            except (msgspec.DecodeError, RecursionError, UnicodeError):
                continue  # The call will be told what is wrong with it.
    return paths
