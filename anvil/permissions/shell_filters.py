"""The parts of a command that need no rule: filters that only read their input, and harmless variables."""

from __future__ import annotations

import itertools
import re

from anvil.permissions.shell_words import Part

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
