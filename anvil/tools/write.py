"""``write_file`` and ``edit``: work the change out first, and make it only if the file is still the same."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.records import Outcome
from actors.tool import Action, Arguments, Effect, Intent, Label
from anvil.tools.base import WorkspaceTool, field, file_errors, parameters, shown
from anvil.tools.diffs import diffs
from anvil.tools.names import escape
from anvil.tools.read import FILE_PATH, open_regular
from anvil.tools.replace import MAX_FILE_BYTES, replace
from anvil.tools.rewrite import Rewrite, rewrite_all
from anvil.tools.workspace import Workspace


class WriteCall(msgspec.Struct):
    file_path: str
    content: str


class WriteFile(WorkspaceTool[WriteCall]):
    shape = WriteCall
    effect = Effect.EDIT
    spec = ToolSpec(
        "write_file",
        "Create a file, or replace all of its content.",
        parameters("file_path", "content", file_path=FILE_PATH, content=field("string")),
    )

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "file_path")
        return self.label_at(path, f"Write {path}", "edit")

    def plan(self, call: WriteCall, token: CancelToken) -> Action:
        return _change(self.workspace, call.file_path, lambda _: _encode(call.content), "Wrote", token)


class Replacement(msgspec.Struct):
    old_string: str | None = None
    new_string: str | None = None
    replace_all: bool | None = None


class EditCall(Replacement, kw_only=True):
    file_path: str
    edits: tuple[Replacement, ...] = ()

    def replacements(self) -> tuple[Replacement, ...]:
        """Models fill in both forms: with one of them empty, or with the same edit twice."""
        listed = [(edit.old_string, edit.new_string) for edit in self.edits]
        if listed and (not self.old_string or (self.old_string, self.new_string) in listed):
            return self.edits
        return (self, *self.edits)


_REPLACEMENT = {"old_string": field("string"), "new_string": field("string"), "replace_all": field("boolean")}


class Edit(WorkspaceTool[EditCall]):
    shape = EditCall
    effect = Effect.EDIT
    spec = ToolSpec(
        "edit",
        "Replace text in a file that you have read. Copy old_string exactly from the file; it must match "
        "once, unless replace_all. For several changes, give edits instead.",
        parameters(
            "file_path",
            file_path=FILE_PATH,
            **_REPLACEMENT,
            edits=field("array", items=parameters("old_string", "new_string", **_REPLACEMENT)),
        ),
    )

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "file_path")
        return self.label_at(path, f"Edit {path}", "edit")

    def plan(self, call: EditCall, token: CancelToken) -> Action:
        return _change(self.workspace, call.file_path, lambda old: _edited(old, call, token), "Edited", token)


def _edited(original: bytes | None, call: EditCall, token: CancelToken) -> bytes:
    if original is None:
        raise ToolError(f"{escape(call.file_path)} does not exist. Check the path, or use write_file.")
    data, edits = original, call.replacements()
    for number, edit in enumerate(edits, 1):
        token.raise_if_cancelled()
        which = f"Edit {number} of {len(edits)} failed, so none was made: " if len(edits) > 1 else ""
        if edit.old_string is None or edit.new_string is None:
            raise ToolError(f"{which}Give both old_string and new_string.")
        everywhere = call.replace_all if edit.replace_all is None else edit.replace_all
        try:
            data = replace(
                data, _encode(edit.old_string), _encode(edit.new_string), everywhere=bool(everywhere)
            )
        except ToolError as error:
            raise ToolError(f"{which}{error}") from None
    if data == original:
        raise ToolError("The file would be the same afterwards, so nothing was changed.")
    return data


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ToolError("The text holds half of a surrogate pair. Write the character itself.") from None


def _change(
    workspace: Workspace, path: str, rewrite: Callable[[bytes | None], bytes], verb: str, token: CancelToken
) -> Action:
    if path.endswith("/"):
        raise ToolError(f"{escape(path)} names a directory. Give a file's path; its folders are made for it.")
    real = workspace.resolve(path, write=True)
    old = editable_bytes(real, path)
    new = rewrite(old)
    protected = workspace.is_protected(workspace.locate(path)) or workspace.is_protected(real)
    intent = Intent(diffs=diffs(escape(real), old, new), protected=protected)

    def confirm() -> None:
        if workspace.resolve(path, write=True) != real or editable_bytes(real, path) != old:
            raise ToolError(f"{escape(path)} changed meanwhile, so it was left alone. Read it and try again.")
        token.raise_if_cancelled()

    def run() -> Outcome:
        rewrite_all([Rewrite(real, path, old, new)], confirm, token)
        return Outcome(f"{verb} {workspace.show(real)}.", diffs=intent.diffs)

    return Action(run, intent)


def editable_bytes(real: Path, path: str) -> bytes | None:
    """The bytes of a file that may be changed, or None if there is none yet."""
    with file_errors(path), contextlib.suppress(FileNotFoundError), open_regular(real, path) as file:
        if not os.access(real, os.W_OK):
            raise ToolError(f"{escape(path)} is read-only.")
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise ToolError(f"{escape(path)} is over {MAX_FILE_BYTES >> 20} MiB. Change it with a command.")
        return file.read()
    return None
