"""Reads and checks what goes into a prompt: its text, its attachments and its response schema.

A mistake in any of them raises ``UsageError``, before a session is stored for it.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import os
import sys
import termios
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import anvil
from anvil.cli.terminal import complain
from anvil.config.parsing import load_json
from anvil.workspace.images import MAX_IMAGE_BYTES, image_type

MAX_BYTES = 64 << 20  # For the text, for all attachments together, and for the schema.
STDIN = "-"


def read_prompt(text: str, attached: Sequence[str]) -> list[str | anvil.Image | anvil.Resource]:
    """Return the content for ``-p`` and ``--attach``, whose paths start from the current directory."""
    if text == STDIN and STDIN in attached:
        raise anvil.UsageError("-p - and --attach - cannot both read stdin.")
    if text == STDIN:
        if len(data := sys.stdin.buffer.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise anvil.UsageError("The prompt is over the limit of 64 MiB.")
        text = data.decode("utf-8-sig", errors="replace")
    elif STDIN not in attached and _has_piped_input():
        complain("What was piped in is not read. Add it with --attach -, or make it the prompt with -p -.")
    anvil.Prompt(text)  # Refuses an empty one.
    parts, room = [], MAX_BYTES
    for name in dict.fromkeys(attached):
        parts.append(part := _piped(room) if name == STDIN else attachment(name, Path.cwd(), room))
        room -= len(part.data if isinstance(part, anvil.Image) else part.content or "")
    return [text, *parts]


def attachment(name: str, folder: Path, most: int) -> anvil.Image | anvil.Resource:
    """Read an image, or a text of at most ``most`` bytes."""
    try:
        with open(folder / name, "rb") as file:
            return _content(name, Path(os.path.abspath(folder / name)).as_uri(), file, most)
    except OSError as error:
        raise anvil.UsageError(f"{name} cannot be attached: {error.strerror}.") from None


def _has_piped_input() -> bool:
    """Look without reading, since a pipe that was merely inherited may never end."""
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _piped(most: int) -> anvil.Image | anvil.Resource:
    if sys.stdin.isatty():
        raise anvil.UsageError("--attach - takes what is piped in, and nothing is.")
    return _content("stdin", "stdin", sys.stdin.buffer, most)


def _content(name: str, uri: str, file: BinaryIO, most: int) -> anvil.Image | anvil.Resource:
    data = file.read(max(most, MAX_IMAGE_BYTES) + 1)
    kind = image_type(data)
    if len(data) > (limit := MAX_IMAGE_BYTES if kind else max(most, 0)):
        raise anvil.UsageError(f"{name} cannot be attached: it is over the limit of {limit:,} bytes.")
    if kind:
        return anvil.Image(kind, base64.b64encode(data).decode())
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return anvil.Resource(uri, data.decode("utf-8-sig"), name)
    raise anvil.UsageError(
        f"{name} cannot be attached: it is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image."
    )


def read_schema(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return checked_schema(load_json(file.read(MAX_BYTES)))
    except (OSError, ValueError) as error:
        raise anvil.UsageError(f"the schema {path}: {error}") from None


def checked_schema(schema: object) -> dict[str, Any]:
    from anvil.prompts.structured_output import SchemaCheck

    return SchemaCheck("", schema).schema.schema
