"""Glob patterns with ``**`` and ``{a,b}``. Pure. Their libraries load on first use, which start-up avoids."""

from __future__ import annotations

import itertools
import re

from anvil.core.errors import ToolError

MAX_LENGTH = 1000
MAX_ALTERNATIVES = 256
_TOO_MANY = f"The glob has more than {MAX_ALTERNATIVES} alternatives. Use fewer braces and brackets."


def alternatives(pattern: str) -> list[str]:
    """Multiply out the braces of a pattern."""
    if len(pattern) > MAX_LENGTH:
        raise ToolError(f"The glob is longer than {MAX_LENGTH} characters.")
    if "," not in pattern:
        return [pattern]
    import bracex

    literal = re.sub(r"[\\$]", r"\\\g<0>", pattern)
    try:
        return list(dict.fromkeys(bracex.iexpand(literal, limit=MAX_ALTERNATIVES)))
    except bracex.ExpansionLimitException:
        raise ToolError(_TOO_MANY) from None


class Glob:
    """A compiled pattern. A name such as ``[id].tsx`` also matches itself."""

    def __init__(self, pattern: str) -> None:
        from wcmatch import glob

        def readings(name: str) -> set[str]:
            as_pattern = name.replace("\\", r"\\")
            return {as_pattern, glob.escape(name)} if "[" in name else {as_pattern}

        choices = (
            "/".join(names)
            for choice in alternatives(pattern)
            for names in itertools.product(*(readings(n) for n in choice.split("/") if n not in ("", ".")))
        )
        if len(patterns := list(itertools.islice(choices, MAX_ALTERNATIVES + 1))) > MAX_ALTERNATIVES:
            raise ToolError(_TOO_MANY)
        self.matches = glob.compile(patterns, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.CASE).match
