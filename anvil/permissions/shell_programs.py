"""What well-known programs do with their arguments: which they run, read or write, and which are harmless."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from anvil.permissions.shell_parser import Part, Script, Word, parse, program

MAX_WORK = 100_000  # Words looked at, and characters of inner scripts parsed.
MAX_GUESSES = 20  # At where a launched command begins.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SHELLS = _names("sh bash zsh dash ash ksh mksh csh tcsh fish")
_TAKE_A_SCRIPT = _SHELLS | _names("su runuser flock script env")  # After -c or -S.
_JOIN_A_SCRIPT = _names("eval watch trap ssh parallel")
# Programs that run the command that follows them: the short options that take a value, and how many other
# arguments come first.
_LAUNCHERS = {
    **dict.fromkeys(_names("! { coproc command builtin noglob nohup setsid busybox caffeinate"), ("", 0)),
    **dict.fromkeys(_names("then do else if elif while until unshare pkexec bunx pnpx trap eval"), ("", 0)),
    **dict.fromkeys(_names("chroot chrt taskset gosu"), ("", 1)),
    **dict.fromkeys(_names("strace ltrace"), ("eopsu", 0)),
    "sudo": ("CDRTUghprtu", 0),
    "doas": ("Cu", 0),
    "runuser": ("gu", 0),
    "env": ("CPu", 0),
    "time": ("fo", 0),
    "timeout": ("ks", 1),
    "nice": ("n", 0),
    "ionice": ("cn", 0),
    "exec": ("a", 0),
    "stdbuf": ("eio", 0),
    "xargs": ("EILPadns", 0),
    "flock": ("Ew", 1),
    "npx": ("p", 0),
    "uvx": ("p", 0),
    "watch": ("n", 0),
    "ssh": ("FJLRilop", 1),
    "parallel": ("j", 0),
}
_RUN_OR_EXEC = _names("uv poetry pipenv pdm hatch pipx conda mamba micromamba bundle pnpm npm yarn")
_PATTERN_FIRST = _names("grep egrep fgrep rg sed awk gawk jq yq")
_READERS = _PATTERN_FIRST | _names("""
    cat tac head tail less more nl od xxd hexdump strings base64 sort uniq cut paste diff cmp wc bat
    cp mv ln tar zip source .
""")
_WRITERS = _names("tee rm rmdir unlink mv touch truncate shred mkdir chmod")
_STREAMS = ("/dev/", "<(")

# Filters need no rule. For each: its options without a value, and those with one. None reaches a file.
_FILTERS = {
    "head": ("qv", "nc"),
    "tail": ("qv", "nc"),
    "wc": ("lwcmL", ""),
    "grep": ("EFPivwxcnoqshaH", "ABCme"),
    "sort": ("bdfghnruVs", "kt"),
    "uniq": ("cdui", "fsw"),
    "cut": ("s", "bcdf"),
}
_LONG = (
    r"--(words|count|reverse|unique|numeric-sort|ignore-case|invert-match|line-number"
    r"|line-buffered|only-matching|extended-regexp|fixed-strings)"
    r"|--(lines|bytes|max-count|context)=\+?\d+|--colou?r=(never|always|auto)"
)
_VARIABLES = """
    CI NO_COLOR FORCE_COLOR CLICOLOR CLICOLOR_FORCE TERM COLUMNS LINES LANG LC_ALL TZ DEBUG VERBOSE NODE_ENV
    NODE_NO_WARNINGS PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONUTF8 PYTHONFAULTHANDLER
    RUST_BACKTRACE RUST_LOG RUST_TEST_THREADS CARGO_TERM_COLOR CGO_ENABLED GOOS GOARCH GOMAXPROCS
"""
_HARMLESS = rf"""({"|".join(_VARIABLES.split())})=(["']?)[\w.,+-]*\2"""  # No value names a path.


def flattened(script: Script) -> Script:
    """Return a script with a part for every program that this one would start, and the files that they name.

    It looks through assignments, launchers such as ``sudo``, and the scripts that shells are given.
    """
    found, scripts, budget = Script(simple=False), [script], MAX_WORK
    for each in scripts:
        found.doubtful |= each.doubtful
        found.reads += each.reads
        found.writes += each.writes
        parts, inputs = list(each.parts), each.inputs
        while parts and budget > 0:
            if not (call := tuple(itertools.dropwhile(_is_assignment, parts.pop()))):
                continue
            _add_call(found, call)
            inner = _scripts(call)
            if inner is None:  # It comes on stdin.
                found.doubtful, inner, inputs = True, [Word(text, text) for text in inputs], []
            found.doubtful |= _is_computed(call[0]) or any(not text.known for text in inner)
            if program(call[0]) not in _JOIN_A_SCRIPT:
                parts += (launched := [*itertools.islice(_launched(call), MAX_GUESSES)])
                found.doubtful |= len(launched) == MAX_GUESSES
            budget -= len(call) + sum(len(text.value) for text in inner)
            scripts += [parse(text.value) for text in inner if budget > 0]
    found.doubtful |= budget <= 0
    return found


def _add_call(script: Script, call: Part) -> None:
    name, operands = program(call[0]), [each for each in call[1:] if not each.value.startswith("-")]
    if name in _PATTERN_FIRST and not any(each.value == "-f" for each in call):
        operands = operands[1:]
    in_place = name == "sed" and any(re.match(r"-[a-zA-Z]*i|--in-place", each.value) for each in call)
    script.parts.append(call)
    if name in _READERS:
        script.reads += operands
    if name in ("cp", "ln", "install"):
        script.writes += operands[-1:]
    elif name in _WRITERS or in_place:
        script.writes += operands


def _is_computed(name: Word) -> bool:
    """Whether only the shell will know which program this is. That of ``$HOME/bin/tool`` is plain."""
    if name.known:
        return name.value not in ("[", "[[") and re.search(r"[*?\[]", program(name)) is not None
    return not re.fullmatch(r'"?\$\{?\w+\}?"?(?:/[\w.-]+)+"?', name.text)


def _is_assignment(word: Word) -> bool:
    return re.match(r"[A-Za-z_]\w*(?:\[.*\])?\+?=", word.value) is not None


def _launched(call: Part) -> Iterator[Part]:
    name, values = program(call[0]), [each.value for each in call]
    if name in _LAUNCHERS and not (name == "command" and values[1:2] in (["-v"], ["-V"])):
        yield from _after_options(call, *_LAUNCHERS[name])
    elif name in _RUN_OR_EXEC and values[1:2] in (["run"], ["exec"]):
        yield from _after_options(call[1:], "np", 0)
    elif name.startswith("python") and values[1:2] == ["-m"]:
        yield call[2:]
    elif name in ("find", "fd"):
        starts = ("-exec", "-execdir", "-ok", "-okdir", "-x", "--exec", "-X", "--exec-batch")
        yield from (call[index + 1 :] for index, value in enumerate(values) if value in starts)
    elif name == "git" and values[1:] and values[1].startswith("-"):  # As if its own options were not there.
        yield from ((call[0], *rest) for rest in _after_options(call, "Cc", 0))


def _after_options(call: Part, with_values: str, skipped: int) -> Iterator[Part]:
    """Yield what a launcher may run. A long option may take the next word or not, so both are tried."""
    index, unsure = 1, False
    while index < len(call):
        value = call[index].value
        if value.startswith("-"):
            unsure = value.startswith("--") and len(value) > 2 and "=" not in value
            flags = "" if value.startswith("--") else value[1:]
            taking = next((at for at, flag in enumerate(flags, 1) if flag in with_values), None)
            index += taking == len(flags)
        elif not unsure and skipped:
            skipped -= 1
        else:
            yield call[index + skipped :]
            if not unsure:
                return
            unsure = False
        index += 1


def _scripts(call: Part) -> list[Word] | None:
    """The shell code among a call's arguments, or None for a shell that would read it from stdin."""
    name, rest = program(call[0]), call[1:]
    if name in _JOIN_A_SCRIPT:
        guesses = filter(None, itertools.islice(_launched(call), MAX_GUESSES))
        return [Word("", " ".join(w.value for w in words), all(w.known for w in words)) for words in guesses]
    if name == "alias":
        return [Word(each.text, each.value.partition("=")[2], each.known) for each in rest]
    if name in ("source", "."):
        return None if rest and rest[0].value.startswith(_STREAMS) else []
    if name not in _TAKE_A_SCRIPT:
        return []
    if name in _SHELLS:  # In ``bash -o pipefail`` the last word is neither a script nor its file.
        takes_one = r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file"
        values = {index for index, each in enumerate(rest, 1) if re.fullmatch(takes_one, each.value)}
        rest = tuple(each for index, each in enumerate(rest) if index not in values)
    switch = r"-[a-z]*S|--split-string" if name == "env" else r"-[a-zA-Z]*c[a-zA-Z]*|--command"
    operands = [each for each in rest if not each.value.startswith(("-", "+"))]
    for index, each in enumerate(rest):
        if re.fullmatch(switch, each.value):
            return [after for after in rest[index + 1 :] if not after.value.startswith("-")][:1] or None
        if name not in _SHELLS and (joined := re.match(r"-[iv]*S|--split-string=|--command=", each.value)):
            return [Word(each.text, each.value[joined.end() :], each.known)]
    from_stdin = not operands or not operands[0].known or operands[0].value.startswith(_STREAMS)
    from_stdin |= any(each.value == "-s" for each in rest)
    asks_about_itself = [each.value for each in rest] in (["--version"], ["--help"])
    return None if name in _SHELLS and from_stdin and not asks_about_itself else []


def without_harmless_variables(part: Part) -> Part:
    return tuple(itertools.dropwhile(lambda each: re.fullmatch(_HARMLESS, each.text), part)) or part


def is_filter(part: Part) -> bool:
    """Tell whether a command only turns its input into output. An unquoted pattern could expand to a file."""
    name = part[0].text
    unquoted = (re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", "", each.text) for each in part)
    if name not in _FILTERS or not all(each.known for each in part) or set("".join(unquoted)) & set("*?[~"):
        return False
    (flags, with_values), words = _FILTERS[name], iter(each.value for each in part[1:])
    operands, has_pattern = 0, name != "grep"
    count = r"|-\d+" if name in ("head", "tail", "grep") else ""
    for value in words:
        if not value.startswith("-"):
            operands += 1
        elif with_values and (found := re.fullmatch(f"-[{flags}]*([{with_values}])(.*)", value, re.DOTALL)):
            if not found[2] and next(words, None) is None:
                return False
            has_pattern |= found[1] == "e"
        elif not re.fullmatch(f"-[{flags}]+|{_LONG}{count}", value):
            return False
    return operands == (0 if has_pattern else 1)  # Any other would name a file.
