r"""File names as text. A control character, or a byte that is not UTF-8, is written as ``\xNN``."""

from __future__ import annotations

import os
import re

_ODD = r"[\x00-\x1f\x7f\ud800-\udfff]"
_ESCAPE = rb"\\x([0189a-f][0-9a-f]|7f)"


def escape(name: str | os.PathLike[str]) -> str:
    if os.fspath(name).isprintable():
        return os.fspath(name)
    return re.sub(_ODD, lambda odd: f"\\x{ord(odd[0]) & 0xFF:02x}", os.fspath(name))


def unescape(text: str) -> str:
    return os.fsdecode(re.sub(_ESCAPE, lambda code: bytes([int(code[1], 16)]), os.fsencode(text)))
