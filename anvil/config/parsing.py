"""Parses JSON and YAML that anyone may have written.

An error is one line that names the place and, where it can, the usual cause. YAML is held to safe types and a
bounded size.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

MAX_DEPTH = 32
MAX_NODES = 10_000
MAX_ALIASED = 100_000  # Nodes and characters that aliases may add to a document.


def load_json(text: str, make_object: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Read one document. Raises ``ValueError``."""
    import json

    try:
        return json.loads(text, object_pairs_hook=make_object)
    except json.JSONDecodeError as error:
        cause = _json_mistake(text[: error.pos].rstrip()[-1:], text[error.pos : error.pos + 1])
        cause = cause or error.msg.removesuffix(" at").removesuffix(" starting").lower()
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"it is not valid JSON at {place}: {cause}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _json_mistake(before: str, found: str) -> str | None:
    if found in ("}", "]") and before == ",":
        return f"a comma may not come before {found}"
    if found in ("/", "#"):
        return "JSON has no comments"
    if found and found in "'\u2018\u2019\u201c\u201d":
        return 'text goes in straight double quotes (")'
    if found and not found.isascii():
        import unicodedata

        return f"it has a {unicodedata.name(found, ascii(found)).lower()} there"
    return None


class YamlError(ValueError):
    """The text is not valid YAML."""


class YamlLimitError(YamlError):
    """The text holds too much, nests too deeply, or has aliases that expand too far."""


def load_yaml(text: str, first_line: int = 1) -> Any:
    """Read one document. A repeated key is an error. Messages count lines from ``first_line``."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning
    from ruamel.yaml.reader import ReaderError

    yaml = YAML(typ="safe", pure=True)
    try:
        if "&" not in text and sum(map(text.count, "[{-?:,")) < MAX_DEPTH:  # It can reach no limit.
            return yaml.load(text)
        _check_limits(YAML(typ="safe", pure=True).parse(text), first_line)
        with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):
            return yaml.load(text)
    except YamlLimitError:
        raise
    except MarkedYAMLError as error:
        # An unclosed quote is noticed at the end of the text, but the mistake is where it opens.
        mark = error.context_mark if "scanning" in (error.context or "") else error.problem_mark
        # The values of a repeated key may be secrets.
        problem = ", ".join(filter(None, (error.context, error.problem))).partition(" with value")[0]
        line = (mark or error.problem_mark).line + first_line
        if error.problem_mark and text[error.problem_mark.index :].startswith("\t"):
            line, problem = error.problem_mark.line + first_line, "YAML takes no tab here. Use spaces."
    except ReaderError as error:
        line, problem = text.count("\n", 0, error.position) + first_line, "control characters are not allowed"
    except Exception as error:  # Such as the date 2024-13-45, which ruamel leaves to datetime to reject.
        raise YamlError(f"a value is not valid: {_one_line(str(error))}") from None
    raise YamlError(f"line {line}: {_one_line(problem)}")


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]


def _check_limits(events: Iterable[Any], first_line: int) -> None:
    """Weigh the parser's events, so that a bomb is refused before any of it is built."""
    from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, NodeEvent

    weights: dict[str | None, int] = {}  # By anchor.
    unclosed: list[tuple[str | None, int]] = []  # Each collection's anchor, and the total at its start.
    nodes = total = aliased = 0
    for event in events:
        line = event.start_mark.line + first_line
        if isinstance(event, CollectionEndEvent):
            anchor, before = unclosed.pop()
            weights[anchor] = total - before
        elif isinstance(event, AliasEvent):
            weight = weights.get(event.anchor, 0)
            total, aliased = total + weight, aliased + weight
            if aliased > MAX_ALIASED:
                raise YamlLimitError(f"line {line}: aliases expand to more than {MAX_ALIASED:,} characters")
        elif isinstance(event, NodeEvent):
            if len(unclosed) == MAX_DEPTH:
                raise YamlLimitError(f"line {line}: nested more than {MAX_DEPTH} levels deep")
            if (nodes := nodes + 1) > MAX_NODES:
                raise YamlLimitError(f"line {line}: more than {MAX_NODES:,} keys and values")
            weights[event.anchor] = weight = 1 + len(getattr(event, "value", ""))
            if isinstance(event, CollectionStartEvent):
                weights[event.anchor] = MAX_ALIASED + 1  # One that holds itself would never end.
                unclosed.append((event.anchor, total))
            total += weight
