"""Slash commands that are kept as Markdown files in a ``commands`` folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from anvil.catalog import frontmatter
from anvil.catalog.agent import MAX_NAME_LENGTH, tool_list
from anvil.catalog.files import Files, encodable
from anvil.catalog.team_file import Owner, with_option_variables
from anvil.core.values import Value

_USED_KEYS = (
    "description",
    "argumenthint",
    "arguments",
    "allowedtools",
    "disallowedtools",
    "disablemodelinvocation",
)
_UNUSED_KEYS = ("model", "effort", "context", "agent", "background", "hooks", "shell")


class CommandFile(Value, frozen=True):
    """``allowed`` and ``denied`` are rules for the prompt that it starts. ``names`` are of its arguments."""

    body: str
    description: str
    hint: str = ""
    names: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # Its other keys that do nothing here.
    name: str = ""
    path: str = ""
    owner: Owner = Owner("")


def commands_in(files: Files, place: str, owner: Owner, confined_to: Path | None) -> Iterator[CommandFile]:
    """The commands of a folder, or the one of a file. One in a subfolder is named ``folder:name``."""
    is_file = os.path.isfile(place)
    for path in [place] if is_file else files.markdown_below(place):
        relative = os.path.basename(path) if is_file else os.path.relpath(path, place)
        name = relative[: -len(".md")].replace("/", ":")
        if confined_to and not Path(os.path.realpath(path)).is_relative_to(confined_to):
            files.skip(path, "it is a link to a file outside the project")
        elif not name.isprintable() or len(name) > MAX_NAME_LENGTH:
            files.skip(path, f"its name must be plain text of at most {MAX_NAME_LENGTH} characters")
        elif command := files.load(path, _parse):
            for caveat in command.caveats:
                files.report(path, f"loaded, but {caveat}")
            files.note_unused(path, command.unused)
            yield replace(command, name=name, path=encodable(path), owner=owner)


def _parse(path: str, text: str) -> CommandFile:
    fields, body = frontmatter.parse_optional(with_option_variables(text), {"disallowedtools"})
    if not body:
        raise ValueError("it has no text")
    first_line = re.sub(r"^[#>*\s]+", "", body).partition("\n")[0]
    description, hint = (fields.get(key, [None])[0] for key in ("description", "argumenthint"))
    if isinstance(hint, list):  # As YAML reads ``[file]``.
        hint = " ".join(f"[{item}]" for item in hint)
    unused = [key for key in _UNUSED_KEYS if key in fields]
    caveats = [f"Anvil does not use its {', '.join(unused)}"] if unused else []
    try:
        allowed = _entries(fields, "allowedtools", "allowed-tools")
    except ValueError as error:
        allowed = ()
        caveats.append(f"it approves nothing: {error}")
    return CommandFile(
        body,
        encodable(str(description or first_line[:200]).strip()),
        encodable(str(hint or "")),
        frontmatter.argument_names(fields),
        allowed,
        _entries(fields, "disallowedtools", "disallowed-tools"),
        tuple(caveats),
        frontmatter.other_keys(text, fields, (*_USED_KEYS, *_UNUSED_KEYS)),
    )


def _entries(fields: frontmatter.Fields, key: str, label: str) -> tuple[str, ...]:
    return tuple(
        encodable(entry) for value in fields.get(key, []) if value for entry in tool_list(label, value)
    )
