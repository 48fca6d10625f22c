"""Says how two texts differ that look the same. It only words errors: nothing is ever matched this way."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Callable, Mapping

from anvil.file_names import escape

Folds = Mapping[str, Callable[[str], str]]

_MOST_NAMES = 20_000
_TABS = "tabs against spaces"
_SPACES = "the number of spaces"


def _replacing(*pairs: tuple[str, str]) -> Callable[[str], str]:
    def fold(text: str) -> str:
        for pattern, plain in pairs:
            text = re.sub(pattern, plain, text)
        return text

    return fold


# Each removes one kind of difference, and no line break.
_CHARACTERS: Folds = {
    "Unicode normalisation (NFC against NFD)": lambda text: unicodedata.normalize("NFC", text),
    "a no-break space or another special space": _replacing(("[\xa0\u2000-\u200a\u202f\u205f\u3000]", " ")),
    "an invisible character": _replacing(("[\xad\u200b-\u200f\u2060\ufe0f\ufeff]", "")),
    "curly against straight quotes": _replacing(
        ("[\u2018-\u201b\u2032]", "'"), ("[\u201c-\u201f\u2033]", '"')
    ),
    "the kind of dash": _replacing(("[\u2010-\u2015\u2212]", "-")),
}
_IN_NAMES: Folds = {**_CHARACTERS, "letter case": str.casefold}
_IN_TEXT: Folds = {
    **_CHARACTERS,
    "single against double quotes": _replacing(('"', "'")),
    _TABS: _replacing(("\t", " ")),
    "spaces at the end of a line": _replacing(("(?<! ) ++(?=\n)", "")),
    _SPACES: _replacing(("  +", " "), ("\n ", "\n")),
}


def near_miss(text: str, wanted: str) -> str | None:
    """Say where a text would hold another but for differences that are hard to see, and what they are."""
    plain, sought = _folded(text, _IN_TEXT), _folded(wanted, _IN_TEXT).strip(" ")
    if not sought.strip() or (at := plain.find(sought)) < 0:
        return None
    first = plain.count("\n", 0, at)
    end = first + sought.count("\n") + 1
    found = "\n".join(text.split("\n", end)[first:end])
    kinds = [kind for kind in _IN_TEXT if _matters(kind, _IN_TEXT, found, wanted)]
    if _TABS in kinds or (not kinds and ("\t" in found) != ("\t" in wanted)):
        sides = ("the file", "old_string")[:: 1 if found.count("\t") >= wanted.count("\t") else -1]
        kinds = [kind for kind in kinds if kind not in (_TABS, _SPACES)]
        kinds.append(f"{sides[0]} has tabs where {sides[1]} has spaces")
    pairs = list(zip(found.split("\n"), wanted.split("\n"), strict=False))
    last = len(pairs) - 1  # It may end, as the first may start, in the middle of one of the file's lines.
    fits = (has.endswith(given) if n < last else given in has for n, (has, given) in enumerate(pairs))
    number = next((n for n, fit in enumerate(fits) if not fit), 0)
    excerpt = "\n".join(has[:200] for has, _ in pairs[:10])
    return (
        f"The closest text is at line {first + 1}:\n{excerpt}\n"
        f"It differs only in this: {'; '.join(kinds) or _SPACES}. "
        f"As JSON, line {first + number + 1} is:\n{json.dumps(pairs[number][0][:400])}\n"
        "Call edit again with the file's own characters."
    )


def lookalike_file(missing: str) -> str:
    """A sentence about the name that an absolute path to nothing was perhaps meant to have, or no text."""
    folder, name = os.path.split(missing)
    while not os.path.lexists(folder):
        folder, name = os.path.split(folder)
    try:
        names = os.listdir(folder)
    except OSError:
        return ""
    sought = _folded(name, _IN_NAMES)
    for other in names[:_MOST_NAMES]:
        if other != name and (other.lower() if other.isascii() else _folded(other, _IN_NAMES)) == sought:
            kinds = "; ".join(kind for kind in _IN_NAMES if _matters(kind, _IN_NAMES, other, name))
            spelling = "" if other.isascii() else f" (as JSON, {json.dumps(other)})"
            return f"There is {escape(other)}{spelling}, whose name differs only in this: {kinds}."
    return ""


def _folded(text: str, folds: Folds, but: str = "") -> str:
    for kind, fold in folds.items():
        if kind != but and not (kind in _CHARACTERS and text.isascii()):
            text = fold(text)
    return text


def _matters(kind: str, folds: Folds, found: str, wanted: str) -> bool:
    return _folded(wanted, folds, kind).strip(" ") not in _folded(found, folds, kind)
