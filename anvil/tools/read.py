"""``read_file`` and ``list_directory``."""

from __future__ import annotations

import binascii
import codecs
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from anvil.config.settings import Count
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.seen_files import spans
from anvil.core.tool import Action, Arguments, Label
from anvil.core.values import FileSeen, Image, Outcome
from anvil.file_names import escape
from anvil.tools.base import BuiltinTool, Continuation, FilePath, Param, shown
from anvil.tools.paging import Page
from anvil.workspace.atomic_write import file_errors
from anvil.workspace.images import MAX_IMAGE_BYTES, image_type
from anvil.workspace.text_edit import MAX_FILE_BYTES

LARGE_BYTES = 1000
_START_BYTES = 1 << 16


def open_regular(real: Path, path: str) -> BinaryIO:
    """Open a file for reading, unless it is something that could block or never end."""
    mode = real.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ToolError(f"{escape(path or '.')} is a directory. See its files with list_directory.")
    if not stat.S_ISREG(mode):
        raise ToolError(f"{escape(path)} is a pipe, a socket or a device, not a regular file.")
    return open(real, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW))


class ReadCall(msgspec.Struct):
    file_path: FilePath
    offset: Annotated[Count, Param("Lines to skip")] = 0
    limit: Annotated[Count, Param("Most lines to read")] = 0
    line_numbers: bool = False
    column: Continuation = 0


class ReadFile(BuiltinTool[ReadCall]):
    call_type = ReadCall
    name = "read_file"
    description = "Read a text file or an image."

    def label(self, arguments: Arguments) -> Label:
        return self.label_at("Read", shown(arguments, "file_path"), "read")

    def action(self, call: ReadCall, token: CancelToken) -> Action:
        real = self.workspace.resolve(call.file_path)
        return self.reading(call.file_path, real, lambda: self._read(call, real, token), token)

    def _read(self, call: ReadCall, real: Path, token: CancelToken) -> Outcome:
        import hashlib

        path = call.file_path
        token.raise_if_cancelled()
        with file_errors(path), open_regular(real, path) as file:
            start = file.read(_START_BYTES)
            size = len(start) if len(start) < _START_BYTES else os.fstat(file.fileno()).st_size
            if media_type := image_type(start):
                return self._image(escape(path), media_type, start + file.read(MAX_IMAGE_BYTES))
            if b"\0" in start[:8000]:
                raise ToolError(f"{escape(path)} is a binary or UTF-16 file of {size} bytes, not UTF-8 text.")
            bom = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
            redact, hashed = self.workspace.redact, hashlib.sha256(start)
            page = Page(call.offset, call.column, call.limit, numbered=call.line_numbers, redact=redact)
            is_noted = size <= MAX_FILE_BYTES  # No tool can overwrite a larger one.
            note = hashed.update if is_noted else len
            rest = _blocks(file, note, token) if len(start) == _START_BYTES else iter(())
            text = page.of(itertools.chain([start[bom:]], rest), counts=is_noted) or "[The file is empty.]"
            if not is_noted:
                return Outcome(text)
            size = file.tell()
        first, last = page.span
        unread = spans([(bom, bom + first), (bom + last, size)])
        self.context.seen.note(seen := FileSeen(escape(real), hashed.hexdigest(), unread, len(text.encode())))
        return Outcome(text, seen=seen)

    def _image(self, name: str, media_type: str, data: bytes) -> Outcome:
        if self.context.accepts_images is False:
            raise ToolError(f"{name} is an image, and this model does not accept images.")
        if len(data) > MAX_IMAGE_BYTES:
            raise ToolError(f"{name} is an image of over {MAX_IMAGE_BYTES:,} bytes. Make a smaller copy.")
        image = Image(media_type, binascii.b2a_base64(data, newline=False).decode())
        return Outcome(f"{name} is an image ({media_type}, {len(data):,} bytes).", images=(image,))


def _blocks(file: BinaryIO, each: Callable[[bytes], object], token: CancelToken) -> Iterator[bytes]:
    while block := file.read(1 << 17):
        token.raise_if_cancelled()
        each(block)
        yield block


def _remark(path: str) -> str:
    """Mark a folder, and give the size of a file that is costly to read."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    if stat.S_ISDIR(status.st_mode):
        return "/"
    return f"\t({status.st_size:,} bytes)" if status.st_size >= LARGE_BYTES else ""


class ListCall(msgspec.Struct):
    path: Annotated[str, Param("Relative path of the folder")]
    offset: Continuation = 0


class ListDirectory(BuiltinTool[ListCall]):
    call_type = ListCall
    name = "list_directory"
    description = "List a directory, with the sizes of large files."

    def label(self, arguments: Arguments) -> Label:
        return self.label_at("List", shown(arguments, "path"), "read")

    def action(self, call: ListCall, token: CancelToken) -> Action:
        folder = self.workspace.resolve(call.path)
        return self.reading(call.path, folder, lambda: self._list(call, folder), token)

    def _list(self, call: ListCall, folder: Path) -> str:
        with file_errors(call.path):
            names = sorted(os.listdir(folder))
        private = {path.name for path in self.workspace.private if path.parent == folder}
        hidden = self.workspace.hidden(folder)
        lines = (
            f"{escape(name)}{_remark(f'{folder}/{name}')}\n".encode()
            for name in names
            if name not in private and not hidden.match(os.path.join(folder, name))
        )
        return Page(call.offset).of(lines) or "[The directory is empty.]"
