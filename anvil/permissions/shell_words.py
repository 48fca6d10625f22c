"""A shell command as the policy sees it: the simple commands that it would run, each as words. Pure."""

from __future__ import annotations

import re

from anvil.core.values import Value

# One shell word that runs nothing and redirects nothing. A bare # is out too: a quote inside a comment
# would hide the next line from this pattern but not from the shell.
_WORD = r"""(?:[^\s;&|<>()$`'"\\#]|\\[^\n]|'[^']*'|"(?:[^"$`\\]|\\[^\n])*+")++"""
_PLAIN_COMMAND = rf"[ \t]*{_WORD}(?:[ \t]+{_WORD})*+\s*"
_QUOTED = r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*+)\""""


class Word(Value, frozen=True):
    """``text`` is as written, and ``value`` without its quotes. ``known``: no expansion can change it."""

    text: str
    value: str
    known: bool = True


Part = tuple[Word, ...]


class Script(Value, frozen=True):
    """The ``parts`` of a command, the files that it redirects from and to, and its here-documents.

    It is ``simple`` if it only chains plain commands, so that approving each part approves the whole. It is
    ``doubtful`` if the shell might see a part that the parser did not.
    """

    parts: tuple[Part, ...] = ()
    reads: tuple[Word, ...] = ()
    writes: tuple[Word, ...] = ()
    inputs: tuple[str, ...] = ()
    simple: bool = True
    doubtful: bool = False


def plain_words(command: str) -> list[str]:
    """The words of a simple command, or none if it chains, substitutes or redirects.

    They keep their quotes, because ``rm '*'`` is not ``rm *``.
    """
    return re.findall(_WORD, command) if re.fullmatch(_PLAIN_COMMAND, command) else []


def program(name: Word) -> str:
    return name.value.rpartition("/")[2].lower()


def is_plain(text: str) -> bool:
    return re.fullmatch(_WORD, text) is not None


def word(text: str) -> Word:
    if not re.search(r"""[\\'"$`{(]""", text):
        return Word(text, text)
    live = re.sub(
        _QUOTED, lambda quoted: "$" if re.search("[$`]", _unescaped(quoted)) else "", text, flags=re.S
    )
    expands = re.search(r"[$`(]", live) or ("{" in live and re.search(r",|\.\.", live))
    return Word(text, re.sub(_QUOTED, _unquoted, text, flags=re.S), not expands)


def _unescaped(quoted: re.Match[str]) -> str:
    return re.sub(r"\\.", "", quoted[3] or "", flags=re.S)


def _unquoted(quoted: re.Match[str]) -> str:
    if quoted[3] is not None:
        return re.sub(r'\\\n|\\([$`"\\])', r"\1", quoted[3])
    return quoted[2] if quoted[1] is None else quoted[1].strip("\n")
