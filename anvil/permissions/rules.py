"""Which calls are covered by a written rule, or by an approval that the user has given. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from anvil.catalog import tool_names
from anvil.core.globs import Glob
from anvil.core.held import is_held, unheld
from anvil.core.tool import Arguments, Label, RuleEffect
from anvil.core.values import Value
from anvil.permissions.shell_parser import Part, Word, plain_words, program, word

Kind = Literal["tool", "read", "edit", "command", "domain", "agent", "skill"]

_HARD_TO_READ = r"[$`{\\]|\b(?:\w{0,2}sh|eval)\b"
# Programs for which one more argument can be any code at all.
_WRAPPERS = """
    sh bash zsh dash ash ksh mksh csh tcsh fish pwsh powershell busybox . source eval exec command builtin
    trap alias let declare typeset local export readonly read mapfile printf test [ [[ ! { time coproc
    python pypy ipython node nodejs deno bun tsx ts-node perl ruby php lua luajit tclsh expect r rscript
    osascript julia java awk gawk mawk sed find fd sqlite psql gdb vi vim nvim emacs
    env sudo doas su gosu wsl runuser pkexec xargs parallel nohup nice ionice chrt taskset timeout
    stdbuf setsid flock watch script strace ltrace chroot nsenter unshare caffeinate ssh tmux screen
    docker podman npx pnpx bunx uv uvx pipx poetry pipenv pdm hatch conda mamba micromamba bundle direnv
"""


class Origin(Value, frozen=True):
    """Where rules were written. ``name`` is for people.

    In a settings file, ``/path`` starts from ``top``, and ``path`` from ``folder``. Where one is empty, the
    session's directory stands in. Only a settings file has a ``top``.
    """

    name: str
    top: str = ""
    folder: str = ""


class WrittenRule(Value, frozen=True):
    """One rule. ``value`` is a tool's name for the kind ``tool``, and else what stood in the parentheses."""

    effect: RuleEffect
    text: str
    origin: Origin
    kind: Kind
    value: str

    @property
    def widens(self) -> bool:
        """Whether it could approve anything. What only reads runs unasked as it is."""
        if self.effect != "allow":
            return False
        if self.kind != "tool":
            return self.kind in ("edit", "command")
        tools = set(tool_names.expand(self.value))
        return not tools or bool(tools & {"edit", "write_file", "run_shell_command"})

    def __str__(self) -> str:
        return f"{self.text} ({self.origin.name})"


class PathPattern(Value, frozen=True):
    """A ``glob`` below the absolute ``folder``. It covers what it matches, and all that lies below that."""

    rule: str  # As a message names it.
    folder: str
    glob: str
    name: str = ""  # It also covers any file outside the folder whose own name fits this.
    loose: bool = False  # It ignores letter case, as some file systems do.
    copy: tuple[str, str] | None = None  # A folder, and the one that it stands in for.


class PathPatterns:
    """Several patterns. A quick test for a piece of plain text rules out most, so hundreds cost little."""

    def __init__(self, patterns: Iterable[PathPattern] = ()) -> None:
        self.patterns = tuple(patterns)
        self._clues = [(_clue(pattern), pattern) for pattern in self.patterns]

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, path: str) -> str | None:
        """The first rule that covers an absolute, normalized path."""
        folded = _fold(path) if self._clues else ""
        for clue, pattern in self._clues:
            if clue in folded and _covers(pattern, path):
                return pattern.rule
        return self.match(unheld(path)) if self._clues and is_held(path) else None

    def names(self, path: str) -> bool:
        """Tell whether a rule spells out this very path, with no wildcard."""
        return any(pattern.folder == path and not pattern.glob for pattern in self.patterns)

    def for_copy(self, copy: str, original: str) -> PathPatterns:
        """The same patterns, which also cover a copy of a folder as they do the original."""
        return PathPatterns(replace(pattern, copy=(copy, original)) for pattern in self.patterns)

    def match_any(self, paths: Iterable[str]) -> str | None:
        return next(filter(None, map(self.match, paths)), None) if self._clues else None


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    import unicodedata

    return unicodedata.normalize("NFC", text).casefold()


def _clue(pattern: PathPattern) -> str:
    """Find a text that every covered path holds."""
    plain = re.split(r"[*?/]", re.sub(r"[\[{].*[\]}]", "*", pattern.glob, flags=re.DOTALL))
    return "" if pattern.copy else _fold(max(plain, key=len) or ("" if pattern.name else pattern.folder))


def _covers(pattern: PathPattern, path: str) -> bool:
    folder, globs, name = _compiled(pattern)
    if pattern.copy and f"{path}/".startswith(f"{pattern.copy[0]}/"):
        path = pattern.copy[1] + path[len(pattern.copy[0]) :]
    path = _fold(path) if pattern.loose else path
    if not f"{path}/".startswith(folder):
        return name is not None and name.matches(path.rpartition("/")[2])
    return not globs or any(glob.matches(path[len(folder) :]) for glob in globs)


@functools.lru_cache(4096)
def _compiled(pattern: PathPattern) -> tuple[str, list[Glob], Glob | None]:
    fold = _fold if pattern.loose else str
    folder, glob, name = fold(pattern.folder), fold(pattern.glob), fold(pattern.name)
    globs = [Glob(glob), Glob(f"{glob}/**")] if glob else []
    return f"{folder.rstrip('/')}/", globs, Glob(name) if name else None


class CommandPattern(Value, frozen=True):
    """A command in which a star with no backslash is any text. If ``open_ended``, arguments may follow."""

    rule: str
    text: str
    open_ended: bool = False

    def covers(self, command: str) -> bool:
        pieces = _pieces(self.text)
        with_arguments = [*pieces[:-1], f"{pieces[-1]} ", ""]
        return fits(pieces, command) or (self.open_ended and fits(with_arguments, command))


class CommandPatterns:
    """Several patterns, indexed by the program that they name, so that hundreds cost little."""

    def __init__(self, patterns: Iterable[CommandPattern] = ()) -> None:
        self.patterns = tuple(patterns)
        self._by_program: dict[str, list[tuple[str, CommandPattern]]] = {}
        for pattern in self.patterns:
            first = pattern.text.partition(" ")[0]
            entry = _pieces(pattern.text)[0], pattern
            self._by_program.setdefault("" if "*" in first else first, []).append(entry)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, command: str) -> str | None:
        """The first rule that covers a command's words, joined by single spaces."""
        named = self._by_program.get(command.partition(" ")[0], [])
        for start, pattern in named + self._by_program.get("", []):
            if command.startswith(start) and pattern.covers(command):
                return pattern.rule
        return None

    def find(self, calls: Iterable[Part]) -> str | None:
        """The first rule that covers any of these calls, however it is quoted and by whatever path."""
        spellings = (text for call in calls for text in _spellings(call)) if self.patterns else ()
        return next(filter(None, map(self.match, spellings)), None)

    def could_find(self, calls: Iterable[Part]) -> bool:
        """Whether a rule might cover one of these calls once the shell has expanded its arguments."""
        for call in calls:
            known = next((index for index, each in enumerate(call) if index and not each.known), 0)
            for text in _spellings(call[:known]) if known else ():
                for start, pattern in self._by_program.get(text.partition(" ")[0], ()):
                    has_star = len(_pieces(pattern.text)) > 1
                    if start.startswith(f"{text} ") or (has_star and f"{text} ".startswith(start)):
                        return True
        return False

    def are_mentioned_in(self, command: str) -> bool:
        """Whether the name of any of their programs stands anywhere in a command's text."""
        text = command.replace("'", "").replace('"', "").lower()
        return any(name.lower() in text for name in self._by_program)


@functools.lru_cache(4096)
def _pieces(text: str) -> list[str]:
    """Split a pattern into the plain texts between its stars."""
    return [piece.replace("\\*", "*") for piece in re.split(r"(?<!\\)\*", text)]


def _spellings(call: Part) -> set[str]:
    arguments = "".join(f" {each.value}" for each in call[1:])
    return {call[0].value + arguments, program(call[0]) + arguments}


class RuleSet(Value, frozen=True):
    """The rules with one effect. Each match gives the rule as a message names it, or None.

    ``tools`` maps a tool's name to its rule, and ``domains``, ``agents`` and ``skills`` a pattern. For deny,
    ``edits`` includes ``reads``: an edit would show what the file holds.
    """

    tools: Mapping[str, str] = {}
    reads: PathPatterns = PathPatterns()
    edits: PathPatterns = PathPatterns()
    commands: CommandPatterns = CommandPatterns()
    domains: Mapping[str, str] = {}
    agents: Mapping[str, str] = {}
    skills: Mapping[str, str] = {}

    def match_host(self, host: str) -> str | None:
        host = plain_host(host)
        for pattern, rule in self.domains.items():
            if host.endswith(pattern.rpartition("*")[2]) and fits_host(pattern, host):
                return rule
        return None

    def match_url(self, url: str) -> str | None:
        if not (url and self.domains):
            return None
        from urllib.parse import urlsplit

        try:
            url = url.strip()
            return self.match_host(urlsplit(url if "://" in url else f"//{url}").hostname or "")
        except ValueError:
            return None


class Rules(Value, frozen=True):
    """Deny beats ask, which beats allow. ``written`` are all of them as their authors wrote them."""

    deny: RuleSet = RuleSet()
    ask: RuleSet = RuleSet()
    allow: RuleSet = RuleSet()
    written: Sequence[WrittenRule] = ()

    def may_ask(self, tool: str, label: Label, arguments: Arguments) -> bool:
        """Whether a call that only reads may raise a question, as far as can be told with no I/O."""
        ask = self.ask
        if not self.written:
            return False
        key = {"run_shell_command": "command", "task": "check"}.get(tool)
        if key in arguments and self._may_ask_about(str(arguments[key])):
            return True
        return bool(
            tool in ask.tools
            or ask.reads.match_any(label.locations)
            or match_name(ask.agents, label.agent or "")
            or (tool == "web_fetch" and ask.match_url(str(arguments.get("url", ""))))
            or (tool == "activate_skill" and match_name(ask.skills, str(arguments.get("name", ""))))
        )

    def _may_ask_about(self, command: str) -> bool:
        """Guess from a command's text, erring towards yes. The parser is not for the session's thread."""
        if self.ask.reads or self.ask.edits or self.ask.commands.are_mentioned_in(command):
            return True
        return bool(self.ask.commands or self.deny.commands) and bool(re.search(_HARD_TO_READ, command))


NO_RULES = Rules()


def match_name(patterns: Mapping[str, str], name: str) -> str | None:
    """Find the rule for an agent or a skill. ``kit:review`` and ``review`` may be one, so either fits."""
    bare = name.casefold().rpartition(":")[2]
    for pattern, rule in patterns.items() if name else ():
        if pattern.rpartition(":")[2] == bare or fits(pattern.split("*"), name.casefold()):
            return rule
    return None


class Approval(Value, frozen=True):
    """What the user has allowed: every edit, one tool, one command, or a command with any arguments."""

    kind: Literal["edits", "tool", "command", "prefix"]
    value: str = ""
    folder: str = ""  # If given, a command is approved only there.

    def __str__(self) -> str:
        match self.kind:
            case "edits":
                return "file edits in this session"
            case "tool":
                return f"the tool {self.value}"
            case "command":
                return f"exactly `{self.value}`" + (f" in {self.folder}" if self.folder else "")
            case "prefix":
                return f"`{self.value}` with any plain arguments"

    def covers(self, text: str, folder: str) -> bool:
        """Whether it approves one part of a command, given as its written words joined by single spaces."""
        if self.kind == "prefix":
            return f"{text} ".startswith(f"{self.value} ")
        return self.kind == "command" and text == self.value and self.folder in ("", folder)


def approval_for(command: str) -> Approval:
    """What "always" approves for this command."""
    words = plain_words(command)
    if words and not runs_its_arguments(word(words[0])):
        return Approval("prefix", " ".join(words))
    return Approval("command", command.strip())


def runs_its_arguments(name: Word) -> bool:
    if re.search(r"[=*?{\[]", name.text):  # An assignment, or a name that the shell has yet to expand.
        return True
    unversioned = re.sub(r"(?<=[a-z])-?\d[\d.]*[a-z]?$", "", program(name).removesuffix(".exe"))
    return unversioned in _WRAPPERS.split()


def fits(pieces: Sequence[str], text: str) -> bool:
    """Whether text is the ``pieces`` of a pattern in order, with anything at all between them."""
    if len(pieces) == 1:
        return text == pieces[0]
    if not text.startswith(pieces[0]):
        return False
    position = len(pieces[0])
    for piece in pieces[1:-1]:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return text.endswith(pieces[-1], position)


def fits_host(pattern: str, host: str) -> bool:
    """Whether a host fits ``*`` (any), ``*.a.org`` (any subdomain), or a name with stars between its dots."""
    wanted, labels = pattern.split("."), host.split(".")
    if wanted[0] == "*" and len(labels) > len(wanted):
        labels = labels[-len(wanted) :]
    return len(wanted) == len(labels) and all(map(fits, (each.split("*") for each in wanted), labels))


def plain_host(host: str) -> str:
    """One spelling for a host's name: in lower case and in ASCII, with no final dot."""
    try:
        host = host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        host = host.encode(errors="replace").decode()
    return host.lower().strip("[]").rstrip(".")
