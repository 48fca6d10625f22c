"""``write_file`` and ``edit``: work the change out first, and make it only if the file is still the same."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
from pathlib import Path
from typing import Annotated

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DeniedError, ToolError
from anvil.core.redaction import MARK, Redactor
from anvil.core.seen_files import spans
from anvil.core.tool import Access, Action, Arguments, Intent, Label
from anvil.core.values import FileSeen, Outcome
from anvil.file_names import escape
from anvil.permissions.policy import denied_by
from anvil.processes.runner import patiently
from anvil.tools.base import BuiltinTool, FilePath, Param, ToolContext, shown
from anvil.tools.read import open_regular
from anvil.workspace.atomic_write import (
    Content,
    Rewrite,
    changed_meanwhile,
    file_errors,
    missing,
    rewrite_all,
)
from anvil.workspace.diffs import diffs, shared_ends, whole_diffs
from anvil.workspace.git import Git
from anvil.workspace.text_edit import MAX_FILE_BYTES, is_utf8, replace


class _Target:
    """A file that a call may change. ``old`` is what it holds, or None if it is not there yet."""

    def __init__(self, context: ToolContext, path: str, token: CancelToken) -> None:
        if path.endswith("/"):
            raise ToolError(
                f"{escape(path)} names a directory. Give a file's path; its folders are made for it."
            )
        self._context, self._path, self._token = context, path, token
        self.real = context.workspace.resolve(path, write=True)
        self.spellings = context.workspace.spellings(path, self.real)
        # Ahead of the policy, since even whether an edit fits would tell what the file holds.
        if rule := context.workspace.rules.deny.edits.match_any(self.spellings):
            raise DeniedError(denied_by(rule))
        self.old = _editable_bytes(self.real, path)
        self.name = context.workspace.show(self.real)
        self.seen = context.seen.get(escape(self.real))

    def can_be_brought_back(self) -> bool:
        """Tell whether undo will keep the file's present content, or Git's index holds it."""
        workspace = self._context.workspace
        if workspace.has_undo and workspace.enters_snapshots(self.real):
            return True
        git = Git(workspace.cwd, workspace.runner, self._token)
        try:
            staged = git.run("ls-files", "-z", "--stage", "--", f":(literal){self.real}").split()[1:2]
            return staged == git.run("hash-object", "--", str(self.real)).split()
        except ToolError:  # There is no repository, or the file lies outside it.
            return False

    def change(self, new: bytes, said: str, seen: FileSeen | None) -> Action:
        """Return the action that writes ``new``, after which the model is told ``said`` and has ``seen``."""
        workspace, path, real, old = self._context.workspace, self._path, self.real, self.old
        intent = Intent(
            paths=self.spellings,
            diffs=diffs(escape(real), old, new, workspace.redact),
            protected=workspace.is_protected(workspace.locate(path)) or workspace.is_protected(real),
            caution=workspace.caution([real]),
            whole_diffs=lambda: whole_diffs(escape(real), old, new, workspace.redact),
        )

        def confirm() -> None:
            if workspace.resolve(path, write=True) != real:
                raise changed_meanwhile(path)

        def run() -> Outcome:
            rewrite = Rewrite(real, path, None if old is None else Content(old), Content(new))
            patiently(lambda: rewrite_all([rewrite], confirm, self._token), self._token)
            workspace.note_approved([real])
            if seen:
                self._context.seen.note(seen)
            return Outcome(said, seen=seen, diffs=intent.diffs)

        return Action(run, intent)


def _editable_bytes(real: Path, path: str) -> bytes | None:
    with file_errors(path), contextlib.suppress(FileNotFoundError), open_regular(real, path) as file:
        if not os.access(real, os.W_OK):
            raise ToolError(f"{escape(path)} is read-only.")
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise ToolError(f"{escape(path)} is over {MAX_FILE_BYTES >> 20} MiB. Change it with a command.")
        return file.read()
    return None


class WriteCall(msgspec.Struct):
    file_path: FilePath
    content: str


class WriteFile(BuiltinTool[WriteCall]):
    call_type = WriteCall
    usual_access = Access.EDIT
    name = "write_file"
    description = "Create a file, or replace all of its content."

    def label(self, arguments: Arguments) -> Label:
        return self.label_at("Write", shown(arguments, "file_path"), "edit")

    def action(self, call: WriteCall, token: CancelToken) -> Action:
        target = _Target(self.context, call.file_path, token)
        name, old, new, seen = target.name, target.old, _encode(call.content), target.seen
        said = f"Wrote {name}."
        if old is not None:
            _check_overwrite(name, old, new, seen, self.workspace.redact)
            if seen is None and old and old != new:
                if not target.can_be_brought_back():
                    raise ToolError(
                        f"{name} was not written, because it exists, you have not read it, and neither undo "
                        "nor Git could bring its content back. Read it first."
                    )
                said += f" It replaced a file of {len(old):,} bytes that you had not read."
            if seen and not seen.is_own and (styled := _in_the_style_of(old, new)) != new:
                new, said = styled, f"{said} Its line ends and any BOM were kept."
        elif not name.isascii() or any(mark in name for mark in " '\""):  # Another name may look the same.
            from anvil.workspace.lookalikes import lookalike_file

            said = f"{said} {lookalike_file(str(target.real))}".rstrip()
        now = FileSeen(escape(target.real), digest(new), is_own=old is None or seen is None or seen.is_own)
        return target.change(new, said, now)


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
        """Return the edits to make. Models fill in both forms: with one empty, or with one edit twice."""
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
        return self.label_at("Edit", shown(arguments, "file_path"), "edit")

    def action(self, call: EditCall, token: CancelToken) -> Action:
        target = _Target(self.context, call.file_path, token)
        if (old := target.old) is None:
            raise missing(call.file_path, target.real, "Check the path, or use write_file.")
        try:
            new = _edited(old, call, token)
        except ToolError:
            if self.workspace.hidden().match_any(target.spellings):
                # The reason quotes the file, and the user has not been asked about reading it.
                raise ToolError(f"The edit does not fit {escape(call.file_path)}. Read it first.") from None
            redacted = self.workspace.redact.data(old)
            if redacted != old and not any(MARK in (each.old_string or "") for each in call.replacements()):
                _edited(redacted, call, token)  # Fails again, with a quotation that cannot end in mid-key.
            raise
        return target.change(new, f"Edited {target.name}.", after_edit(target.seen, old, new))


def _edited(original: bytes, call: EditCall, token: CancelToken) -> bytes:
    data, edits = original, call.replacements()
    for number, edit in enumerate(edits, 1):
        token.raise_if_cancelled()
        which = f"Edit {number} of {len(edits)} failed, so none was made: " if len(edits) > 1 else ""
        if edit.old_string is None or edit.new_string is None:
            raise ToolError(f"{which}Give both old_string and new_string.")
        everywhere = bool(call.replace_all if edit.replace_all is None else edit.replace_all)
        try:
            data = replace(data, _encode(edit.old_string), _encode(edit.new_string), everywhere=everywhere)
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


def digest(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def _check_overwrite(name: str, old: bytes, new: bytes, seen: FileSeen | None, redact: Redactor) -> None:
    """Raises ``ToolError`` if the write would erase something that was kept from the model."""
    refusal = f"{name} was not written, because"
    if seen and seen.digest != digest(old):
        raise ToolError(
            f"{refusal} it has changed since you read it. Read it again and keep what is new, or use edit."
        )
    if seen and seen.unread:
        start = seen.unread[0][0]
        offset, column = old.count(b"\n", 0, start), start - old.rfind(b"\n", 0, start) - 1
        column -= len(codecs.BOM_UTF8) * (not offset and old.startswith(codecs.BOM_UTF8))
        raise ToolError(
            f"{refusal} you have read only part of it, and the rest would be lost. Use edit, or first read "
            f"the rest, from offset={offset}{f' and column={column}' if column > 0 else ''}."
        )
    if new.count(MARK.encode()) > old.count(MARK.encode()) and redact.data(old) != old:
        raise ToolError(f"{refusal} {MARK} would replace a key in it that you are not shown. Use edit.")
    if "\ufffd".encode() in new and not is_utf8(old):
        raise ToolError(
            f"{refusal} it is not UTF-8, and \ufffd would replace text that you cannot see. Use edit."
        )


def _in_the_style_of(old: bytes, new: bytes) -> bytes:
    """New content with the old BOM and line ends. A line that stays keeps its end; others get the usual."""
    bom = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) or new.startswith(codecs.BOM_UTF8) else b""
    old, new = old.removeprefix(bom), new.removeprefix(bom)
    crlf, ends = old.count(b"\r\n"), old.count(b"\n")
    if not ends and b"\r" not in old:
        return bom + new
    if crlf in (0, ends):
        return bom + new.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n" if crlf else b"\n" if ends else b"\r")
    usual = b"\r\n" if crlf * 2 > ends else b"\n"
    before: dict[bytes, list[bytes]] = {}  # The ends that each line had, with the first last.
    for line in reversed(list(io.BytesIO(old))):
        text, end = _split(line)
        before.setdefault(text, []).extend(filter(None, [end]))
    lines = map(_split, io.BytesIO(new))
    return bom + b"".join(text + (end and (before.get(text) or [usual]).pop()) for text, end in lines)


def after_edit(seen: FileSeen | None, old: bytes, new: bytes) -> FileSeen | None:
    """Return what a model has seen of a file once it is edited, or None if it had no up-to-date view."""
    if seen is None or seen.digest != digest(old):
        return None
    head, tail = shared_ends(old, new) if seen.unread else (0, 0)

    def moved(spot: int, if_inside: int) -> int:
        if spot >= len(old) - tail:
            return spot + len(new) - len(old)
        return spot if spot <= head else if_inside

    unread = spans((moved(start, head), moved(end, len(new) - tail)) for start, end in seen.unread)
    return msgspec.structs.replace(seen, digest=digest(new), unread=unread)


def _split(line: bytes) -> tuple[bytes, bytes]:
    end = b"\r\n" if line.endswith(b"\r\n") else b"\n" if line.endswith(b"\n") else b""
    return line.removesuffix(end), end
