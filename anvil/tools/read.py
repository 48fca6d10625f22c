"""``read_file`` and ``list_directory``."""

from __future__ import annotations

import codecs
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.records import Outcome
from actors.tool import Action, Arguments, Label
from anvil.settings import Count
from anvil.tools.base import WorkspaceTool, field, file_errors, parameters, shown
from anvil.tools.names import escape
from anvil.tools.page import Page

FILE_PATH = field("string", "Relative path")


def open_regular(real: Path, path: str) -> BinaryIO:
    """Open a file for reading, unless it is something that could block or never end."""
    mode = real.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ToolError(f"{escape(path or '.')} is a directory. See its files with list_directory.")
    if not stat.S_ISREG(mode):
        raise ToolError(f"{escape(path)} is a pipe, a socket or a device, not a regular file.")
    return open(real, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW))


class ReadCall(msgspec.Struct):
    file_path: str
    offset: Count = 0
    limit: Count = 0
    column: Count = 0  # In no schema: the note on a cut line tells of it.


class ReadFile(WorkspaceTool[ReadCall]):
    shape = ReadCall
    spec = ToolSpec(
        "read_file",
        "Read a text file.",
        parameters(
            "file_path",
            file_path=FILE_PATH,
            offset=field("integer", "Lines to skip"),
            limit=field("integer", "Most lines to read"),
        ),
    )

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "file_path")
        return self.label_at(path, f"Read {path}", "read")

    def plan(self, call: ReadCall, token: CancelToken) -> Action:
        return Action(lambda: Outcome(self._read(call, token) or "[The file is empty.]"))

    def _read(self, call: ReadCall, token: CancelToken) -> str:
        path = call.file_path
        with file_errors(path), open_regular(self.workspace.resolve(path), path) as file:
            start = file.read(8000)
            if b"\0" in start:
                size = os.fstat(file.fileno()).st_size
                raise ToolError(f"{escape(path)} is a binary or UTF-16 file of {size} bytes, not UTF-8 text.")
            file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
            return Page(call.offset, call.column, call.limit).of(_blocks(file, token))


def _blocks(file: BinaryIO, token: CancelToken) -> Iterator[bytes]:
    while block := file.read(1 << 17):
        token.raise_if_cancelled()
        yield block


class ListCall(msgspec.Struct):
    path: str
    offset: Count = 0  # In no schema: the note on a cut list tells of it.


class ListDirectory(WorkspaceTool[ListCall]):
    shape = ListCall
    spec = ToolSpec(
        "list_directory",
        "List the files and folders in a directory.",
        parameters("path", path=field("string", "Relative path of the folder")),
    )

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "path")
        return self.label_at(path, f"List {path}", "read")

    def plan(self, call: ListCall, token: CancelToken) -> Action:
        return Action(lambda: Outcome(self._list(call) or "[The directory is empty.]"))

    def _list(self, call: ListCall) -> str:
        folder = self.workspace.resolve(call.path)
        with file_errors(call.path):
            names = sorted(os.listdir(folder))
        private = {path.name for path in self.workspace.private if path.parent == folder}
        lines = (
            f"{escape(name)}{'/' if os.path.isdir(f'{folder}/{name}') else ''}\n".encode()
            for name in names
            if name not in private
        )
        return Page(call.offset).of(lines)
