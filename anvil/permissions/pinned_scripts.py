"""The scripts that a hook or a server runs. Trust is for their content too, since a pull can change it."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Mapping

from anvil.permissions.shell_parser import parse
from anvil.permissions.shell_programs import invocations
from anvil.permissions.shell_words import program

MAX_HASHED_BYTES = 4 << 20

_INLINE = ("-c", "-m", "-p")
_INTERPRETER = r"(?:python|pypy|node|deno|bun|tsx|ts-node|ruby|perl|php|lua|pwsh|source|\.|\w{0,2}sh)[\d.]*"


def pinned_scripts(command: str, variables: Mapping[str, str], cwd: str, top: str) -> dict[str, str]:
    """The digest of each script below ``top`` that a shell command plainly runs."""
    pinned, folders = {}, [cwd]
    for word, is_folder in _script_words(command):
        path = re.sub(r"\$(\w+)|\$\{(\w+)(?::-[^}]*)?\}", lambda v: variables.get(v[1] or v[2], v[0]), word)
        name = re.sub(r"^~(?=/)", lambda _: variables["HOME"], path)
        places = [os.path.normpath(os.path.join(folder, name)) for folder in reversed(folders)]
        path = next(filter(os.path.lexists, places), places[0])  # A cd may have ended with its subshell.
        if is_folder:
            folders.append(path)
        elif path.startswith(f"{top}/") and "\0" not in path and (digest := script_digest(path)):
            pinned[path] = digest
    return pinned


def script_digest(path: str) -> str | None:
    """A large file is a program that was built or installed, so its size and time stand for it."""
    try:
        if not os.path.isfile(path):
            return None
        if (status := os.stat(path)).st_size > MAX_HASHED_BYTES:
            return f"{status.st_size}-{status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@functools.lru_cache(1024)
def _script_words(command: str) -> list[tuple[str, bool]]:
    """List the words that name scripts and, marked as true, the folders that ``cd`` goes to."""
    words = []
    for name, *arguments in reversed(invocations(parse(command)).calls):  # As they are written.
        operands = [each.value for each in arguments if each.value != "run" and each.value[:1] != "-"]
        if "/" in name.value or re.search(r"\.(?:py|[cm]?[jt]s)$", name.value):
            words.append((name.value, False))
        if name.value == "cd":
            words += ((folder, True) for folder in operands[:1])
        elif re.fullmatch(_INTERPRETER, program(name)) and arguments and arguments[0].value not in _INLINE:
            words += ((script, False) for script in operands[:1])
        elif re.fullmatch(_INTERPRETER, program(name)) and not operands:  # As in sh < check.sh.
            words += ((script, False) for script in re.findall(r"(?<!<)<\s*[\"']?([^\s<;&|()\"']+)", command))
    return words
