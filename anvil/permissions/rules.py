"""The approvals that a user's answers leave behind, and exactly which calls each one covers."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Literal

from anvil.core.values import Value
from anvil.permissions.shell_words import plain_words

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


class Rule(Value, frozen=True):
    """``edits``: every edit. ``tool``: one tool. ``command``: one command. ``prefix``: it, with arguments.

    With a ``folder``, a command is approved only there.
    """

    kind: Literal["edits", "tool", "command", "prefix"]
    value: str = ""
    folder: str = ""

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
        """``text`` is one part of a command: its words as written, joined by single spaces."""
        if self.kind == "prefix":
            return f"{text} ".startswith(f"{self.value} ")
        return self.kind == "command" and text == self.value and self.folder in ("", folder)


def rule_for_command(command: str) -> Rule:
    """What "always" approves for this command."""
    words = plain_words(command)
    if words and not runs_its_arguments(words[0]):
        return Rule("prefix", " ".join(words))
    return Rule("command", command.strip())


def runs_its_arguments(word: str) -> bool:
    if re.search(r"[=*?{\[]", word):  # An assignment, or a name that the shell has yet to expand.
        return True
    program = shlex.split(word)[0].rpartition("/")[2].lower()
    unversioned = re.sub(r"(?<=[a-z])-?\d[\d.]*[a-z]?$", "", program.removesuffix(".exe"))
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
    """``*`` is every host, and ``*.a.org`` every subdomain. Any other star stays between two dots."""
    wanted, labels = pattern.split("."), host.split(".")
    if wanted[0] == "*" and len(labels) > len(wanted):
        labels = labels[-len(wanted) :]
    return len(wanted) == len(labels) and all(
        fits(want.split("*"), label) for want, label in zip(wanted, labels, strict=True)
    )


def plain_host(host: str) -> str:
    """One spelling for a host's name: in lower case and in ASCII, with no final dot."""
    try:
        host = host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        host = host.encode(errors="replace").decode()
    return host.lower().strip("[]").rstrip(".")
