"""Instructions to coding agents: ``AGENTS.md``, ``CLAUDE.md`` and ``.claude/rules``, with their imports."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from anvil.catalog import frontmatter
from anvil.catalog.files import Files, encodable, is_markdown
from anvil.core.errors import ToolError
from anvil.core.globs import Glob, alternatives
from anvil.core.values import Value

MAX_HOPS = 4
MAX_FILES = 500
MAX_TOTAL_CHARACTERS = 1_000_000

_FENCE = r"(?ms)^[ \t]*(`{3,}+|~{3,}+).*?(?:^[ \t]*\1|\Z)"
_FENCE_OR_COMMENT = rf"{_FENCE}|^<!--.*?(?:(?P<closed>-->)[ \t]*\n?|\Z)"


class InstructionFile(Value, frozen=True):
    """One file of instructions. With ``globs``, it applies only once such a file is read."""

    path: str
    name: str  # Its path, as the model is told it.
    text: str
    imported_by: str = ""
    globs: tuple[str, ...] = ()
    folder: str = ""  # Where the globs start.

    @property
    def section(self) -> str:
        return f"# Instructions from {self.name}\n\n{self.text}"

    def applies_to(self, path: str) -> bool:
        below = path.removeprefix(f"{self.folder}/")
        return below != path and any(Glob(glob).matches(below) for glob in self.globs)


class _Parsed(Value, frozen=True):
    text: str
    imports: tuple[str, ...] = ()
    globs: tuple[str, ...] = ()


class InstructionReader(msgspec.Struct):
    """Reads each file once. ``refusal`` says why a path may not be reached by an import or a link, if so."""

    files: Files
    root: Path
    home: Path | None
    refusal: Callable[[str], str | None]
    passed_over: list[str] = []  # Each CLAUDE.md that an AGENTS.md beside it replaces.
    _seen: set[str] = set()
    _characters: int = 0

    def of_user(self) -> list[InstructionFile]:
        if self.home is None:
            return []
        paths = [f"{self.home}/.claude/CLAUDE.md", f"{self.home}/.agents/AGENTS.md"]
        return list(self._all(paths, f"{self.home}/.claude/rules", str(self.root), is_user=True))

    def of_folder(self, folder: Path) -> list[InstructionFile]:
        first, *others = [*filter(os.path.lexists, (f"{folder}/AGENTS.md", f"{folder}/CLAUDE.md"))] or [""]
        paths = [first, f"{folder}/.claude/CLAUDE.md", f"{folder}/CLAUDE.local.md"]
        found = list(self._all(paths, f"{folder}/.claude/rules", str(folder), is_user=False))
        self.passed_over += (path for path in others if os.path.realpath(path) not in self._seen)
        return found

    def _all(
        self, paths: Iterable[str], rules: str, folder: str, *, is_user: bool
    ) -> Iterator[InstructionFile]:
        for path in filter(os.path.lexists, paths):
            yield from self._with_imports(path, _parse, folder, is_user)
        for path in filter(is_markdown, self.files.walk(rules)) if os.path.lexists(rules) else ():
            yield from self._with_imports(path, _parse_rule, folder, is_user)

    def _with_imports(
        self, first: str, parse: Callable[[str, str], _Parsed], folder: str, is_user: bool
    ) -> Iterator[InstructionFile]:
        """Read a file and its imports, the nearest first, so that each is reached by its fewest hops."""
        queue = [(first, "", 0)]
        globs: tuple[str, ...] = ()
        for path, importer, hops in queue:
            if not (parsed := self._load(path, importer, hops, _parse if importer else parse, is_user)):
                continue
            globs = globs or parsed.globs
            if parsed.text:
                yield InstructionFile(encodable(path), self._name(path), parsed.text, importer, globs, folder)
            for written in parsed.imports:
                if imported := self._locate(written, path):
                    queue.append((imported, encodable(path), hops + 1))

    def _load(
        self, path: str, importer: str, hops: int, parse: Callable[[str, str], _Parsed], is_user: bool
    ) -> _Parsed | None:
        real = os.path.realpath(path)
        if real in self._seen:
            return None
        if not is_user and not Path(real).is_relative_to(self.root):
            how = f"{importer} imports it from" if importer else "it is a link to a file"
            cause: str | None = f"{how} outside the project"
        elif hops > MAX_HOPS:
            cause = f"it is more than {MAX_HOPS} imports away"
        elif len(self._seen) >= MAX_FILES or self._characters >= MAX_TOTAL_CHARACTERS:
            cause = f"instructions are limited to {MAX_FILES} files and {MAX_TOTAL_CHARACTERS:,} characters"
        else:
            is_indirect = importer or (real != path and not is_user)
            cause = (self.refusal(path) or self.refusal(real)) if is_indirect else None
        if cause:
            self.files.skip(path, cause)
            return None
        self._seen.add(real)
        parsed = self.files.load(path, parse)
        self._characters += len(parsed.text) if parsed else 0
        return parsed

    def _locate(self, written: str, importer: str) -> str | None:
        """Find the file that an ``@`` names. Most name a person or a package, and those are only text."""
        if written.startswith("~/") and self.home is None:
            return None
        for name in dict.fromkeys((written, written.rstrip(".,;:!?)*_"))):
            name = f"{self.home}{name[1:]}" if name.startswith("~/") else name
            if os.path.isfile(path := os.path.normpath(os.path.join(os.path.dirname(importer), name))):
                return path
        if name.lower().endswith(".md"):
            self.files.warn(importer, f"it imports {name[:200]}, which does not exist")
        return None

    def _name(self, path: str) -> str:
        for folder, short in (self.root, ""), (self.home, "~/"):
            if folder and path.startswith(f"{folder}/"):
                return encodable(short + path.removeprefix(f"{folder}/"))
        return encodable(path)


def joined(instructions: Sequence[InstructionFile]) -> str:
    """Join the instructions that apply from the start, for a system prompt."""
    return "\n\n".join(each.section for each in instructions if not each.globs)


def _parse(path: str, text: str) -> _Parsed:
    if "<!--" in text:  # Code stays, and so does all after a comment that is never closed.
        text = re.sub(_FENCE_OR_COMMENT, lambda found: "" if found["closed"] else found[0], text)
    if "@" not in text:
        return _Parsed(text.strip())
    prose = re.sub(r"`[^`\n]*`", "", re.sub(_FENCE, "", text))
    written = re.findall(r"(?<![^\s(*])@((?:\\ |[^\s\0])+)", prose)
    imports = (name.replace("\\ ", " ").partition("#")[0] for name in written if len(name) < 1000)
    return _Parsed(text.strip(), tuple(dict.fromkeys(imports))[:MAX_FILES])


def _parse_rule(path: str, text: str) -> _Parsed:
    fields, body = frontmatter.parse(text, (), optional=True)
    globs: list[str] = []
    for value in fields.get("paths", []):
        for item in value if isinstance(value, list) else [value or ""]:
            # Split at the commas outside braces, and at the lines of a list that was not quite YAML.
            pieces = re.findall(r"(?:\{[^{}]*\}|[^,\n])+", str(item))
            globs += (piece.strip().removeprefix("- ").strip("\"' ") for piece in pieces)
    try:
        globs = [each for glob in filter(None, globs) for each in alternatives(glob)]
    except ToolError as error:
        raise ValueError(f"in paths: {error}") from None
    return replace(_parse(path, body), globs=tuple(f"{g}**" if g.endswith("/") else g for g in globs))
