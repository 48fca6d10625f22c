"""Front matter as people write it, which is often not quite YAML.

The header is cut into its top-level entries. An unquoted value is taken as the text that it is, so a colon
in a description does no harm, and most files never need the YAML parser. Lists and the rest go to it.
"""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Collection
from typing import Any

import msgspec

from anvil.catalog.files import encodable
from anvil.config.parsing import YamlError, YamlLimitError, load_yaml

MAX_KEYS = 200

Fields = dict[str, list[Any]]  # For each key in its `canonical` form, every value that it was given.

_FENCE = re.compile(r"^---+[ \t]*$", re.MULTILINE)
_KEY = re.compile(r"""(["']?(?:[\w$][\w$. -]{0,63}|<<)["']?)[ \t]{0,64}:(.*)""")
_NOT_DIALOGUE = re.compile(r"(?!(?:user|assistant):)[a-z][\w.-]*:(?:\s|$)")
_MISPLACED_KEY = re.compile(
    r"""^(?: [^\S\n]* ([\w-]+) [^\S\n]* [:=\uff1a]    # Indented, or with another sign for the colon.
           | [^\w\n]+ ([a-z][\w-]*) ["'*`]* :         # In a bullet or in bold. A capital would mean prose.
           | \?\ + ([\w-]+)                           # YAML's explicit key.
           | ([a-z][\w-]*) \ [A-Z\[]                  # With no colon.
         )""",
    re.MULTILINE | re.VERBOSE,
)
_INDICATORS = "\"'[{|>&*!#-"
_CLOSERS = {'"': '"', "'": "'", "[": "]", "{": "}"}
_NULLS = ("null", "Null", "NULL", "~")


class _Entry(msgspec.Struct):
    """A top-level key and the lines of its value. ``label`` is the key as written."""

    label: str
    key: str
    line: int
    lines: list[str]
    runs_on: bool = False  # It is a description that has left YAML behind.

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip()

    @property
    def is_plain(self) -> bool:
        start = self.text if self.key == "description" else self.lines[0]
        return bool(self.key) and start[:1] not in _INDICATORS

    @property
    def may_be_text(self) -> bool:
        """Whether a value that is not YAML reads as text, as ``[WIP] Reviews code`` does."""
        is_closed = _CLOSERS.get(self.text[:1], "") in self.text[1:]
        return is_closed if self.key in ("name", "description") else self.key != "<<"

    @property
    def source(self) -> str:
        return (f"{self.label}: " if self.label else "") + "\n".join(self.lines)


def canonical(key: object) -> str:
    """Spell a key in one way, whether it is ``maxTurns``, ``max_turns`` or ``Max-Turns``."""
    return re.sub(r"""[-_ "']""", "", str(key)).casefold()


def parse(text: str, limits: Collection[str], *, optional: bool = False) -> tuple[Fields, str]:
    """Split a file into its fields and its body, or raise ValueError. Front matter may be ``optional``.

    ``limits`` are the canonical keys that take something away. Rather than lose one, the file is refused.
    """
    opening = _FENCE.match(text, len(text) - len(text.lstrip()))
    if not opening and optional:
        return {}, text.strip()
    if not opening:
        raise ValueError("it does not start with front matter (a line of ---)")
    closing = _FENCE.search(text, opening.end())
    if not closing:
        raise ValueError("its front matter has no closing line of ---")
    header, body = text[opening.end() : closing.start()], text[closing.end() :]
    entries = _cut(textwrap.dedent(header), text.count("\n", 0, opening.end()) + 1, limits)
    fields, as_text = _read(entries)

    doubtful = [entry.source for entry in as_text]
    if entries[-1].runs_on and len(entries[-1].lines) > 2 and (fence := _FENCE.search(body)):
        # What closed the header may be a rule in the description, with more keys above the real end.
        doubtful.append(body[: fence.start()].rpartition("\n\n")[2])
    for key in map("".join, _MISPLACED_KEY.findall("\n".join(doubtful))):
        if canonical(key) in limits and canonical(key) not in fields:
            raise ValueError(f"{key} is inside another value; start a line of the front matter with '{key}:'")
    return fields, body.strip()


def other_keys(text: str, fields: Fields, used: Collection[str]) -> tuple[str, ...]:
    """Return the keys that are not among the canonical ``used`` ones, as the file spells them."""
    if not (others := [key for key in fields if key not in used]):
        return ()
    labels = (found[1] for line in text.split("\n") if (found := _KEY.match(line.strip())))
    spelt = {canonical(label): label for label in reversed(list(labels))}
    return tuple(spelt.get(key, key) for key in others)


def _cut(header: str, first_line: int, limits: Collection[str]) -> list[_Entry]:
    entries = [_Entry("", "", first_line, [])]
    for number, line in enumerate(header.split("\n"), first_line):
        last, match = entries[-1], _KEY.match(line)
        key = canonical(match[1]) if match else ""
        is_ours = key in limits or key in ("name", "description", "<<")
        if match and (is_ours or (_NOT_DIALOGUE.match(line) if last.runs_on else match[2][:1] in " \t")):
            value = match[2].strip()
            entries.append(_Entry(match[1], key, number, [value], key == "description" and _runs_on(value)))
        elif line.startswith("#"):
            last.lines.append("")
        else:
            content = line.lstrip(" \t")  # YAML forbids the tabs that people indent with.
            last.lines.append(line[: len(line) - len(content)].expandtabs() + content)
            last.runs_on |= last.key == "description" and bool(line[:1].strip())
    if len(entries) - 1 > MAX_KEYS:
        raise ValueError(f"its front matter has more than {MAX_KEYS} keys")
    return entries


def _runs_on(value: str) -> bool:
    """Whether a description that starts like this may go on over lines that look like keys."""
    if value.startswith(('"', "'")):
        return value[0] not in value[1:]
    return ": " in f"{value} "


def _read(entries: list[_Entry]) -> tuple[Fields, list[_Entry]]:
    """The fields, and the entries that were taken as text."""
    as_text = [entry for entry in entries if entry.is_plain]
    values: list[tuple[int, str, Any]] = []
    structured = []
    for entry in entries:
        if entry.is_plain:
            values.append((entry.line, entry.key, _text(entry)))
        elif prose := _prose(entry):
            values.append((entry.line, entry.key, prose))
        elif entry.source.strip():
            structured.append(entry)
    try:
        values += _yaml(structured)  # Together, so that anchors reach from one to another.
    except YamlLimitError:
        raise
    except YamlError:
        for entry in structured:
            try:
                values += _yaml([entry])
            except YamlError as error:
                if isinstance(error, YamlLimitError) or not entry.may_be_text:
                    raise
                as_text.append(entry)
                values.append((entry.line, entry.key, _text(entry)))
    fields: Fields = {}
    for _, key, value in sorted(values, key=lambda item: item[0]):
        fields.setdefault(key, []).append(encodable(value) if isinstance(value, str) else value)
    return fields, as_text


def _prose(entry: _Entry) -> str | None:
    """Read a description in its usual YAML forms. It can run to pages, which the parser is slow on."""
    if entry.key != "description":
        return None
    if entry.lines[0] in ("|", "|-") and not entry.runs_on:
        return textwrap.dedent("\n".join(entry.lines[1:]))
    if entry.lines[0] in (">", ">-") and not entry.runs_on:
        return _fold(entry.lines[1:])
    with contextlib.suppress(msgspec.MsgspecError):
        return msgspec.json.decode(entry.text, type=str)
    return None


def _yaml(entries: list[_Entry]) -> list[tuple[int, str, Any]]:
    if not entries:
        return []
    lines: list[str] = []
    for entry in entries:  # Spaced as in the file, so that an error names the right line.
        lines += [""] * (entry.line - entries[0].line - len(lines)) + entry.source.split("\n")
    document = load_yaml("\n".join(lines), entries[0].line) or {}
    starts = {entry.key: entry.line for entry in entries if entry.key}
    # A key goes missing when a quote or a bracket from an earlier line swallows it.
    if not isinstance(document, dict) or not starts.keys() - {"<<"} <= set(map(canonical, document)):
        raise YamlError(f"line {entries[0].line}: expected 'key: value'")
    return [(starts.get(canonical(key), 0), canonical(key), value) for key, value in document.items()]


def _text(entry: _Entry) -> str | None:
    text = entry.text
    if text in _NULLS:
        return None
    if entry.key != "description":
        return re.sub(r"(?m)(?:^|[ \t])#.*", "", text).strip()
    if not entry.runs_on:
        text = re.sub(r"\s#\s.*", "", text)  # A comment, unlike the # of "issue #42".
    text = re.sub(r"\A[|>][-+]?\n", "", text)
    if text[:1] in "\"'" and text[:1] == text[-1:]:
        text = text[1:-1]
    return _fold(text.split("\n"))


def _fold(lines: list[str]) -> str:
    """Put each paragraph on one line."""
    paragraphs = "\n".join(line.strip() for line in lines).split("\n\n")
    return "\n".join(paragraph.strip().replace("\n", " ") for paragraph in paragraphs if paragraph)
