"""Instructions to coding agents: ``AGENTS.md``, ``CLAUDE.md`` and ``.claude/rules``, with their imports."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from anvil.catalog import frontmatter
from anvil.catalog.files import Files, encodable
from anvil.core.errors import ToolError
from anvil.core.globs import Glob, alternatives
from anvil.core.values import Value

MAX_HOPS = 4
MAX_FILES = 500
MAX_TOTAL_CHARACTERS = 1_000_000

_FENCE = r"(?ms)^[ \t]*(`{3,}+|~{3,}+).*?(?:^[ \t]*\1|\Z)"
_COMMENT = r"(?ms)^<!--.*?(?:-->[ \t]*\n?|(\Z))"


class InstructionFile(Value, frozen=True):
    """``name`` is its path as the model is told it. With ``globs``, it applies once such a file is read."""

    path: str
    name: str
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
    imports: tuple[str, ...]
    globs: tuple[str, ...] = ()


class InstructionReader:
    """Reads each file once. ``refusal`` says why a path may not be reached by an import or a link, if so."""

    def __init__(
        self, files: Files, root: Path, home: Path | None, refusal: Callable[[str], str | None]
    ) -> None:
        self.passed_over: list[str] = []  # Each CLAUDE.md that an AGENTS.md beside it replaces.
        self._files = files
        self._root = root
        self._home = home
        self._refusal = refusal
        self._seen: set[str] = set()
        self._characters = 0

    def of_user(self) -> list[InstructionFile]:
        if self._home is None:
            return []
        paths = [f"{self._home}/.claude/CLAUDE.md", f"{self._home}/.agents/AGENTS.md"]
        return list(self._all(paths, f"{self._home}/.claude/rules", str(self._root), is_user=True))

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
        for path in self._files.markdown_below(rules) if os.path.lexists(rules) else ():
            yield from self._with_imports(path, _parse_rule, folder, is_user)

    def _with_imports(
        self, first: str, parse: Callable[[str, str], _Parsed], folder: str, is_user: bool
    ) -> Iterator[InstructionFile]:
        """Nearer files come first, so that each is reached by its fewest hops. A cycle ends by itself."""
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
        if not is_user and not Path(real).is_relative_to(self._root):
            how = f"{importer} imports it from" if importer else "it is a link to a file"
            cause: str | None = f"{how} outside the project"
        elif hops > MAX_HOPS:
            cause = f"it is more than {MAX_HOPS} imports away"
        elif len(self._seen) >= MAX_FILES or self._characters >= MAX_TOTAL_CHARACTERS:
            cause = f"instructions are limited to {MAX_FILES} files and {MAX_TOTAL_CHARACTERS:,} characters"
        else:
            is_indirect = importer or (real != path and not is_user)
            cause = (self._refusal(path) or self._refusal(real)) if is_indirect else None
        if cause:
            self._files.skip(path, cause)
            return None
        self._seen.add(real)
        parsed = self._files.load(path, parse)
        self._characters += len(parsed.text) if parsed else 0
        return parsed

    def _locate(self, written: str, importer: str) -> str | None:
        """Most words after an ``@`` name a person or a package, so one that names no file is only text."""
        if written.startswith("~/") and self._home is None:
            return None
        for name in dict.fromkeys((written, written.rstrip(".,;:!?)*_"))):
            name = f"{self._home}{name[1:]}" if name.startswith("~/") else name
            if os.path.isfile(path := os.path.normpath(os.path.join(os.path.dirname(importer), name))):
                return path
        if name.lower().endswith(".md"):
            self._files.report(importer, f"loaded, but it imports {name[:200]}, which does not exist")
        return None

    def _name(self, path: str) -> str:
        for folder, short in (self._root, ""), (self._home, "~/"):
            if folder and path.startswith(f"{folder}/"):
                return encodable(short + path.removeprefix(f"{folder}/"))
        return encodable(path)


def joined(instructions: Sequence[InstructionFile]) -> str:
    """Those that apply from the start, for a system prompt."""
    return "\n\n".join(each.section for each in instructions if not each.globs)


def _parse(path: str, text: str) -> _Parsed:
    if "<!--" in text:
        text = re.sub(f"{_FENCE}|{_COMMENT.removeprefix('(?ms)')}", _without_comment, text)
    if "@" not in text:
        return _Parsed(text.strip(), ())
    prose = re.sub(r"`[^`\n]*`", "", re.sub(_FENCE, "", text))
    written = re.findall(r"(?<![^\s(*])@((?:\\ |[^\s\0])+)", prose)
    imports = dict.fromkeys(
        name.replace("\\ ", " ").partition("#")[0] for name in written if len(name) < 1000
    )
    return _Parsed(text.strip(), tuple(imports)[:MAX_FILES])


def _without_comment(found: re.Match[str]) -> str:
    """Code stays, and so does all after a comment that is never closed."""
    return "" if found[1] is None and found[2] is None else found[0]


def _parse_rule(path: str, text: str) -> _Parsed:
    fields, body = frontmatter.parse_optional(text, ())
    globs: list[str] = []
    for value in fields.get("paths", []):
        for item in value if isinstance(value, list) else [value or ""]:
            globs += (glob.strip("\"' ") for glob in _split(str(item)))
    try:
        globs = [each for glob in filter(None, globs) for each in alternatives(glob)]
    except ToolError as error:
        raise ValueError(f"in paths: {error}") from None
    parsed = _parse(path, body)
    return _Parsed(parsed.text, parsed.imports, tuple(f"{g}**" if g.endswith("/") else g for g in globs))


def _split(globs: str) -> list[str]:
    """At the commas outside braces, and at the lines of a list that was not quite YAML."""
    return [each.strip().removeprefix("- ") for each in re.findall(r"(?:\{[^{}]*\}|[^,\n])+", globs)]
