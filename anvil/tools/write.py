"""``write_file`` and ``edit``: work the change out first, and make it only if the file is still the same."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DeniedError, ToolError
from anvil.core.redaction import MARK
from anvil.core.tool import Access, Action, Arguments, Intent, Label
from anvil.core.values import FileSeen, Outcome
from anvil.file_names import escape
from anvil.permissions.policy import denied_by
from anvil.processes.admission import patiently
from anvil.tools.base import BuiltinTool, Param, ToolContext, shown
from anvil.tools.overwriting import after_edit, check_overwrite, digest, in_the_style_of
from anvil.tools.read import FilePath, open_regular
from anvil.workspace.atomic_write import Rewrite, file_errors, missing, rewrite_all
from anvil.workspace.diffs import diffs, whole_diffs
from anvil.workspace.git import Git
from anvil.workspace.text_edit import MAX_FILE_BYTES, replace
from anvil.workspace.workspace import Workspace


class WriteCall(msgspec.Struct):
    file_path: FilePath
    content: str


class WriteFile(BuiltinTool[WriteCall]):
    call_type = WriteCall
    usual_access = Access.EDIT
    name = "write_file"
    description = "Create a file, or replace all of its content."

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "file_path")
        return self.label_at(path, f"Write {path}", "edit")

    def action(self, call: WriteCall, token: CancelToken) -> Action:
        real, old = _target(self.workspace, call.file_path)
        name, new, seen = (
            self.workspace.show(real),
            _encode(call.content),
            self.context.seen.get(escape(real)),
        )
        said = f"Wrote {name}."
        if old is None:
            said += _twin(name, real)
        else:
            check_overwrite(name, old, new, seen, self.workspace.redact)
            if seen is None and old and old != new:
                if not _can_be_brought_back(self.workspace, real, token):
                    raise ToolError(
                        f"{name} was not written, because it exists, you have not read it, and neither undo "
                        "nor Git could bring its content back. Read it first."
                    )
                said += f" It replaced a file of {len(old):,} bytes that you had not read."
            if seen and not seen.is_own and (styled := in_the_style_of(old, new)) != new:
                new, said = styled, f"{said} Its line ends and any BOM were kept."
        now = FileSeen(escape(real), digest(new), is_own=old is None or seen is None or seen.is_own)
        return _change(self.context, call.file_path, real, old, new, Outcome(said, seen=now), token)


def _can_be_brought_back(workspace: Workspace, real: Path, token: CancelToken) -> bool:
    """Tell whether undo will keep a file's present content, or Git's index holds it."""
    if workspace.has_undo and workspace.enters_snapshots(real):
        return True
    git = Git(workspace.cwd, workspace.runner, token)
    try:
        staged = git.run("ls-files", "-z", "--stage", "--", f":(literal){real}").split()[1:2]
        return staged == git.run("hash-object", "--", str(real)).split()
    except ToolError:  # There is no repository, or the file lies outside it.
        return False


def _twin(name: str, real: Path) -> str:
    """A new file, or its new folder, may have been meant to be one whose name only looks the same."""
    if name.isascii() and not any(mark in name for mark in " '\""):
        return ""
    from anvil.workspace.lookalikes import lookalike_file

    return f" {lookalike_file(str(real))}".rstrip()


class Replacement(msgspec.Struct):
    old_string: Annotated[str | None, Param(required=True)] = None
    new_string: Annotated[str | None, Param(required=True)] = None
    replace_all: bool | None = None


class EditCall(msgspec.Struct):
    file_path: FilePath
    old_string: str | None = None
    new_string: str | None = None
    replace_all: bool | None = None
    edits: tuple[Replacement, ...] = ()

    def replacements(self) -> tuple[Replacement, ...]:
        """Models fill in both forms: with one of them empty, or with the same edit twice."""
        listed = [(edit.old_string, edit.new_string) for edit in self.edits]
        if listed and (not self.old_string or (self.old_string, self.new_string) in listed):
            return self.edits
        return (Replacement(self.old_string, self.new_string, self.replace_all), *self.edits)


class Edit(BuiltinTool[EditCall]):
    call_type = EditCall
    usual_access = Access.EDIT
    name = "edit"
    description = (
        "Replace text in a file that you have read. Copy old_string exactly from the file; it must match "
        "once, unless replace_all. For several changes, give edits instead."
    )

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "file_path")
        return self.label_at(path, f"Edit {path}", "edit")

    def action(self, call: EditCall, token: CancelToken) -> Action:
        real, old = _target(self.workspace, call.file_path)
        if old is None:
            raise missing(call.file_path, real, "Check the path, or use write_file.")
        try:
            new = _edited(old, call, token)
        except ToolError:
            if self.workspace.hidden().match_any(self.workspace.spellings(call.file_path, real)):
                # The reason quotes the file, and the user has not been asked about reading it.
                raise ToolError(f"The edit does not fit {escape(call.file_path)}. Read it first.") from None
            shown_bytes = self.workspace.redact.data(old)
            if shown_bytes != old and not any(
                MARK in (each.old_string or "") for each in call.replacements()
            ):
                _edited(shown_bytes, call, token)  # Fails again, with a quotation that cannot end in mid-key.
            raise
        now = after_edit(self.context.seen.get(escape(real)), old, new)
        outcome = Outcome(f"Edited {self.workspace.show(real)}.", seen=now)
        return _change(self.context, call.file_path, real, old, new, outcome, token)


def _edited(original: bytes, call: EditCall, token: CancelToken) -> bytes:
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


def _target(workspace: Workspace, path: str) -> tuple[Path, bytes | None]:
    if path.endswith("/"):
        raise ToolError(f"{escape(path)} names a directory. Give a file's path; its folders are made for it.")
    real = workspace.resolve(path, write=True)
    # Ahead of the policy, since even whether an edit fits would tell what the file holds.
    if rule := workspace.rules.deny.edits.match_any(workspace.spellings(path, real)):
        raise DeniedError(denied_by(rule))
    return real, editable_bytes(real, path)


def _change(
    context: ToolContext,
    path: str,
    real: Path,
    old: bytes | None,
    new: bytes,
    outcome: Outcome,
    token: CancelToken,
) -> Action:
    workspace = context.workspace
    protected = workspace.is_protected(workspace.locate(path)) or workspace.is_protected(real)
    intent = Intent(
        paths=workspace.spellings(path, real),
        diffs=diffs(escape(real), old, new, workspace.redact),
        protected=protected,
        caution=workspace.caution([real]),
        whole_diffs=lambda: whole_diffs(escape(real), old, new, workspace.redact),
    )

    def confirm() -> None:
        if workspace.resolve(path, write=True) != real:
            raise ToolError(f"{escape(path)} changed meanwhile, so it was left alone. Read it and try again.")

    def run() -> Outcome:
        patiently(lambda: rewrite_all([Rewrite(real, path, old, new)], confirm, token), token)
        workspace.note_approved([real])
        if outcome.seen:
            context.seen.note(outcome.seen)
        return msgspec.structs.replace(outcome, diffs=intent.diffs)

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
