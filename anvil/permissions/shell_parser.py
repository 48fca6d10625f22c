"""Splits a shell command into its parts, with tree-sitter's grammar of bash.

That grammar is made for editors, and now and then reads a command otherwise than bash does. So nothing is
taken on trust: a command is simple only if every node, every word and all the text between them is of a kind
listed here, and it is doubtful wherever a word still holds something that the shell would run.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import TYPE_CHECKING

import msgspec

from anvil.core.values import Value

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_COMMAND_LENGTH = 32_000  # On some nonsense the grammar takes quadratic time: a second at this length.
MAX_DEPTH = 200

_COMMANDS = {"command", "declaration_command", "unset_command"}
_REDIRECTS = {"file_redirect", "herestring_redirect", "heredoc_redirect"}
_CHAINS = {"program", "list", "pipeline", "subshell", "redirected_statement", "command_substitution"}
_OPERATORS = {";", "&", "&&", "||", "|", "|&", "(", ")", "$("}
_WORDS = {"command_name", "word", "number", "string", "string_content", '"', "raw_string", "concatenation"}
_SIMPLE = {*_CHAINS, *_OPERATORS, *_WORDS, "command", "file_redirect", "file_descriptor", "comment"}
_SIMPLE |= {"<", ">", ">>", ">|", "&>", "&>>", ">&", "variable_assignment", "variable_name", "="}
_ONE_WORD = {"variable_assignment", "simple_expansion", "concatenation"}
_INERT = {"raw_string", "ansi_c_string", "comment", "`", "``", "$(", "$((", "$`"}
_SPACE = rb"(?:\\\n)*+[ \t](?:[ \t]|\\\n)*+"
# One shell word that runs nothing and redirects nothing. A bare # is out too: a quote inside a comment
# would hide the next line from this pattern but not from the shell.
_WORD = r"""(?:[^\s;&|<>()$`'"\\#]|\\[^\n]|'[^']*'|"(?:[^"$`\\]|\\[^\n])*+")++"""
_PLAIN_COMMAND = rf"[ \t]*{_WORD}(?:[ \t]+{_WORD})*+\s*"
_QUOTED = r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*+)\""""


class Word(Value, frozen=True):
    """One word of a command."""

    text: str  # As it is written.
    value: str  # Without its quotes.
    known: bool = True  # No expansion can change it.


Part = tuple[Word, ...]


class Script(msgspec.Struct):
    """The ``parts`` of a command, the files that it reads and writes, and its here-documents."""

    parts: list[Part] = []
    reads: list[Word] = []
    writes: list[Word] = []
    inputs: list[str] = []
    simple: bool = True  # It only chains plain commands, so that approving each part approves the whole.
    doubtful: bool = False  # The shell might see a part that the parser did not.


def plain_words(command: str) -> list[str]:
    """The words of a simple command, or none if it chains, substitutes or redirects.

    They keep their quotes, because ``rm '*'`` is not ``rm *``.
    """
    return re.findall(_WORD, command) if re.fullmatch(_PLAIN_COMMAND, command) else []


def program(name: Word) -> str:
    return name.value.rpartition("/")[2].lower()


def word(text: str) -> Word:
    if not re.search(r"""[\\'"$`{(]""", text):
        return Word(text, text)
    live = re.sub(_QUOTED, _expansions, text, flags=re.S)
    expands = re.search(r"[$`(]", live) or ("{" in live and re.search(r",|\.\.", live))
    return Word(text, re.sub(_QUOTED, _unquoted, text, flags=re.S), not expands)


def _expansions(quoted: re.Match[str]) -> str:
    """Reduce quoted text to a ``$`` if the shell expands anything in it."""
    return "$" if re.search("[$`]", re.sub(r"\\.", "", quoted[3] or "", flags=re.S)) else ""


def _unquoted(quoted: re.Match[str]) -> str:
    if quoted[3] is not None:
        return re.sub(r'\\\n|\\([$`"\\])', r"\1", quoted[3])
    return quoted[2] if quoted[1] is None else quoted[1].strip("\n")


def parse(command: str) -> Script:
    if words := plain_words(command):  # Most commands, and these need no parser.
        return Script([tuple(map(word, words))])
    if len(command) > MAX_COMMAND_LENGTH:
        return Script(simple=False, doubtful=True)
    from tree_sitter import Parser

    # The grammar would join a line that starts with a backslash to the line before.
    source = re.sub(r"(?<!\\)\n(?=\\.)", "\n ", command).encode(errors="replace")
    tree = Parser(_bash()).parse(source)
    if tree.root_node.has_error:
        return Script(simple=False, doubtful=True)
    return _ParsedScript(source=source).read(tree.root_node)


@functools.cache
def _bash() -> Language:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())


class _ParsedScript(Script, kw_only=True):
    """A script that is filled in by one walk over the tree of its ``source``."""

    source: bytes
    _position: int = 0

    def read(self, root: Node) -> Script:
        self.doubtful = re.search(rb"[\x00\r\v\f]", self.source) is not None  # Spaces to the grammar alone.
        self._visit(root, "", 0)
        self._skip_to(len(self.source))
        self.simple &= not self.doubtful and bool(self.parts)
        return self

    def _visit(self, node: Node, parent: str, depth: int) -> None:
        kind, children = node.type, node.children
        if depth > MAX_DEPTH:
            self.doubtful = True
            return
        if kind not in _SIMPLE or (kind == "variable_assignment" and parent != "command"):
            self.simple = False
        if kind in _ONE_WORD:  # The grammar skips some blanks, and so takes the next word in.
            self.doubtful |= any(
                one.end_byte < other.start_byte for one, other in itertools.pairwise(children)
            )
        if kind in _COMMANDS:
            self._command(children)
        elif kind == "file_redirect":
            self._redirect(node)
        elif kind == "herestring_redirect":
            self.inputs.append(word(self._text(children[-1])).value)
        elif kind == "heredoc_redirect":
            children = self._heredoc(node)
        elif kind == "test_command":
            self.parts.append((word("["),))
        elif kind == "command_substitution" and "\\" in (text := self._text(node)) and "`" in text:
            self.doubtful = True  # Backquotes nest by escapes.
        elif not children:
            self._leaf(node)
        for child in children:
            self._visit(child, kind, depth + 1)

    def _command(self, children: list[Node]) -> None:
        words, end = [], None
        for child in children:
            if child.type not in _REDIRECTS:
                gap = b" " if end is None else self.source[end : child.start_byte]
                self.doubtful |= gap != b" " and not re.fullmatch(_SPACE, gap)
                words.append(self._word(child))
            end = child.end_byte
        self.parts.append(tuple(words))

    def _word(self, node: Node) -> Word:
        text = self._text(node)
        if self.simple and not (text.isalnum() or re.fullmatch(_WORD, self._without_substitutions(node))):
            self.simple = False
        return word(text)

    def _without_substitutions(self, node: Node) -> str:
        """Return a word's text with a stand-in for each ``$(...)``, which is judged as a part of its own."""
        if node.type == "command_substitution":
            return "_" if self._text(node).startswith("$(") else "`"
        if node.type not in ("string", "concatenation"):
            return self._text(node)
        pieces: list[str] = []
        end = node.start_byte
        for child in node.children:
            pieces += self.source[end : child.start_byte].decode(), self._without_substitutions(child)
            end = child.end_byte
        return "".join(pieces)

    def _redirect(self, node: Node) -> None:
        targets = node.children_by_field_name("destination")
        operator = next(child for child in node.children if not child.is_named)
        self.doubtful |= len(targets) > 1  # The others are really arguments.
        for target in targets[:1]:
            self.doubtful |= b"\n" in self.source[operator.end_byte : target.start_byte]
            if not (operator.type in (">&", "<&") and target.type == "number"):
                (self.reads if operator.type == "<" else self.writes).append(self._word(target))

    def _heredoc(self, node: Node) -> list[Node]:
        """Note a here-document, and return those of its children that can run something."""
        named = {child.type: child for child in node.children}
        self.doubtful |= node.child_by_field_name("argument") is not None
        if body := named.get("heredoc_body"):
            self.inputs.append(text := self._text(body))
            if not re.search(r"""['"\\]""", self._text(named["heredoc_start"])):
                parsed = sum(child.type == "command_substitution" for child in body.children)
                self.doubtful |= _count_substitutions(text) > parsed
                return node.children
        return [child for child in node.children if child.type != "heredoc_body"]

    def _leaf(self, node: Node) -> None:
        start, text = node.start_byte, self._text(node)
        self._skip_to(start)
        self._position = node.end_byte
        if node.type == "comment":
            before = self.source[max(0, start - 2) : start]
            self.doubtful |= start > 0 and not re.search(rb"(?:^|[^\\])[ \t\n]\Z", before)
        elif node.type not in _INERT and ("`" in text or "$(" in text):
            self.doubtful |= _count_substitutions(text) > 0
        elif node.type == "word" and "\n" in text:
            self.doubtful = True

    def _skip_to(self, position: int) -> None:
        if self.source[self._position : position].replace(b"\\\n", b"").strip(b" \t\n"):
            self.simple = False

    def _text(self, node: Node) -> str:
        return self.source[node.start_byte : node.end_byte].decode(errors="replace")


def _count_substitutions(text: str) -> int:
    return len(re.findall(r"`|\$\(", re.sub(r"\\.", "", text)))
