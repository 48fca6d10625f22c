"""What well-known programs do with their arguments: which they run, read or write. Pure."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from anvil.core.values import Value
from anvil.permissions.shell_parser import Part, Script, Word, parse, program

MAX_WORK = 100_000  # Words looked at, and characters of inner scripts parsed.
MAX_GUESSES = 20  # At where a launched command begins.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SHELLS = _names("sh bash zsh dash ash ksh mksh csh tcsh fish")
_TAKE_A_SCRIPT = _SHELLS | _names("su runuser flock script")  # After -c.
_JOIN_A_SCRIPT = _names("eval watch trap ssh parallel")
# Programs that run the command that follows them: the short options that take a value, and how many other
# arguments come first.
_LAUNCHERS = {
    **dict.fromkeys(_names("! { coproc command builtin noglob nohup setsid busybox caffeinate"), ("", 0)),
    **dict.fromkeys(_names("then do else if elif while until unshare pkexec bunx pnpx"), ("", 0)),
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
    "trap": ("", 0),
    "eval": ("", 0),
    "ssh": ("FJLRilop", 1),
    "parallel": ("j", 0),
}
_RUN_OR_EXEC = _names("uv poetry pipenv pdm hatch pipx conda mamba micromamba bundle pnpm npm yarn")
_READERS = _names("""
    cat tac head tail less more nl od xxd hexdump strings base64 sort uniq cut paste diff cmp wc bat
    cp mv ln tar zip source . grep egrep fgrep rg sed awk gawk jq yq
""")
_PATTERN_FIRST = _names("grep egrep fgrep rg sed awk gawk jq yq")
_WRITERS = _names("tee rm rmdir unlink mv touch truncate shred mkdir chmod")


class Invocations(Value, frozen=True):
    """Every program that a command would start, each with its arguments, and the files that it names."""

    calls: tuple[Part, ...]
    reads: tuple[Word, ...]
    writes: tuple[Word, ...]
    doubtful: bool


def invocations(script: Script) -> Invocations:
    """It looks through assignments, launchers such as ``sudo``, and the scripts that shells are given."""
    calls: list[Part] = []
    reads: list[Word] = []
    writes: list[Word] = []
    doubtful, scripts, budget = False, [script], MAX_WORK
    for each in scripts:
        doubtful |= each.doubtful
        reads += each.reads
        writes += each.writes
        parts, inputs = list(each.parts), each.inputs
        while parts and budget > 0:
            if not (call := _without_assignments(parts.pop())):
                continue
            calls.append(call)
            reads += _read(call)
            writes += _written(call)
            inner = _scripts(call)
            if inner is None:  # It comes on stdin.
                doubtful, inner, inputs = True, [Word(text, text) for text in inputs], ()
            doubtful |= _is_computed(call[0]) or any(not text.known for text in inner)
            if program(call[0]) not in _JOIN_A_SCRIPT:
                parts += (launched := [*itertools.islice(_launched(call), MAX_GUESSES)])
                doubtful |= len(launched) == MAX_GUESSES
            budget -= len(call) + sum(len(text.value) for text in inner)
            scripts += [parse(text.value) for text in inner if budget > 0]
    return Invocations((*calls,), (*reads,), (*writes,), doubtful or budget <= 0)


def _is_computed(name: Word) -> bool:
    """Whether only the shell will know which program this is. That of ``$HOME/bin/tool`` is plain."""
    if name.known:
        return name.value not in ("[", "[[") and re.search(r"[*?\[]", program(name)) is not None
    return not re.fullmatch(r'"?\$\{?\w+\}?"?(?:/[\w.-]+)+"?', name.text)


def _without_assignments(part: Part) -> Part:
    assigns = (re.match(r"[A-Za-z_]\w*(?:\[.*\])?\+?=", each.value) for each in part)
    return part[next((index for index, found in enumerate(assigns) if not found), len(part)) :]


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
    """The word after a long option may be that option's value or the command, so both are given."""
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
        return [_joined(words) for words in itertools.islice(_launched(call), MAX_GUESSES) if words]
    if name == "alias":
        return [Word(each.text, each.value.partition("=")[2], each.known) for each in rest]
    if name in ("source", "."):
        return None if rest and _is_a_stream(rest[0]) else []
    if name not in _TAKE_A_SCRIPT and name != "env":
        return []
    if name in _SHELLS:
        rest = _without_option_values(rest)
    switch = r"-[a-z]*S|--split-string" if name == "env" else r"-[a-zA-Z]*c[a-zA-Z]*|--command"
    operands = [each for each in rest if not each.value.startswith(("-", "+"))]
    for index, each in enumerate(rest):
        if re.fullmatch(switch, each.value):
            return [after for after in rest[index + 1 :] if not after.value.startswith("-")][:1] or None
        if name not in _SHELLS and (joined := re.match(r"-[iv]*S|--split-string=|--command=", each.value)):
            return [Word(each.text, each.value[joined.end() :], each.known)]
    from_stdin = not operands or not operands[0].known or _is_a_stream(operands[0])
    from_stdin |= any(each.value == "-s" for each in rest)
    asks_about_itself = [each.value for each in rest] in (["--version"], ["--help"])
    return None if name in _SHELLS and from_stdin and not asks_about_itself else []


def _is_a_stream(file: Word) -> bool:
    return file.value.startswith(("/dev/", "<("))


def _without_option_values(arguments: Part) -> Part:
    """In ``bash -o pipefail`` the last word is neither a script nor its file."""
    takes_one = r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file"
    values = {index for index, each in enumerate(arguments, 1) if re.fullmatch(takes_one, each.value)}
    return tuple(each for index, each in enumerate(arguments) if index not in values)


def _joined(words: Part) -> Word:
    text = " ".join(each.value for each in words)
    return Word(text, text, all(each.known for each in words))


def _operands(call: Part) -> list[Word]:
    operands = [each for each in call[1:] if not each.value.startswith("-")]
    has_pattern = program(call[0]) in _PATTERN_FIRST and not any(each.value == "-f" for each in call)
    return operands[1:] if has_pattern else operands


def _read(call: Part) -> list[Word]:
    return _operands(call) if program(call[0]) in _READERS else []


def _written(call: Part) -> list[Word]:
    name = program(call[0])
    if name in ("cp", "ln", "install"):
        return _operands(call)[-1:]
    in_place = name == "sed" and any(re.match(r"-[a-zA-Z]*i|--in-place", each.value) for each in call)
    return _operands(call) if in_place or name in _WRITERS else []


# For each filter: its options without a value, and those with one. None reads, writes or runs anything.
_OPTIONS = {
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
_HARMLESS = re.compile(rf"""({"|".join(_VARIABLES.split())})=(["']?)[\w.,+-]*\2""")  # No value names a path.


def without_harmless_variables(part: Part) -> Part:
    return tuple(itertools.dropwhile(lambda each: _HARMLESS.fullmatch(each.text), part)) or part


def is_filter(part: Part) -> bool:
    """Tell whether a command only turns its input into output. An unquoted pattern could expand to a file."""
    if part[0].text not in _OPTIONS or not all(each.known and not _may_expand(each.text) for each in part):
        return False
    (flags, with_values), words = _OPTIONS[part[0].text], iter(each.value for each in part[1:])
    operands, has_pattern = 0, part[0].text != "grep"
    count = r"|-\d+" * (part[0].text in ("head", "tail", "grep"))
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


def _may_expand(text: str) -> bool:
    return bool(re.search(r"[*?\[~]", re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", "", text)))
