"""YAML from files that anyone may have written: safe types, bounded size, one-line errors."""

from __future__ import annotations

from typing import Any

MAX_DEPTH = 32
MAX_NODES = 10_000
MAX_ALIASED = 100_000  # Nodes and characters that aliases may add to a document.


class YamlError(ValueError):
    """The text is not valid YAML."""


class YamlLimitError(YamlError):
    """The text holds too much, nests too deeply, or has aliases that expand too far."""


def load_yaml(text: str, first_line: int = 1) -> Any:
    """Read one document. A repeated key is an error. Messages count lines from ``first_line``."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    yaml = YAML(typ="safe", pure=True)
    _bound(yaml, first_line)
    try:
        return yaml.load(text)
    except YamlLimitError:
        raise
    except MarkedYAMLError as error:
        # An unclosed quote is noticed at the end of the text, but the mistake is where it opens.
        mark = error.context_mark if "scanning" in (error.context or "") else error.problem_mark
        # The values of a repeated key may be secrets.
        problem = ", ".join(filter(None, (error.context, error.problem))).partition(" with value")[0]
        line = (mark or error.problem_mark).line + first_line
    except ReaderError as error:
        line, problem = text.count("\n", 0, error.position) + first_line, "control characters are not allowed"
    except Exception as error:  # Such as the date 2024-13-45, which ruamel leaves to datetime to reject.
        raise YamlError(f"a value is not valid: {_one_line(str(error))}") from None
    raise YamlError(f"line {line}: {_one_line(problem)}")


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]


def _bound(yaml: Any, first_line: int) -> None:
    """Weigh each node as it is composed, so that a bomb is refused before any of it is built."""
    from ruamel.yaml.events import AliasEvent

    composer, compose = yaml.composer, yaml.composer.compose_node
    composer.warn_double_anchors = False
    weights: dict[int, int] = {}
    depth = total = aliased = 0

    def compose_node(parent: Any, index: Any) -> Any:
        nonlocal depth, total, aliased
        event = yaml.parser.peek_event()
        line, before = event.start_mark.line + first_line, total
        if depth == MAX_DEPTH:
            raise YamlLimitError(f"line {line}: nested more than {MAX_DEPTH} levels deep")
        if len(weights) >= MAX_NODES:
            raise YamlLimitError(f"line {line}: more than {MAX_NODES:,} keys and values")
        depth += 1
        node = compose(parent, index)
        depth -= 1
        if isinstance(event, AliasEvent):
            weight = weights.get(id(node), MAX_ALIASED + 1)  # A node that holds itself has no weight yet.
            total, aliased = total + weight, aliased + weight
            if aliased > MAX_ALIASED:
                raise YamlLimitError(f"line {line}: aliases expand to more than {MAX_ALIASED:,} characters")
        else:
            total += 1 + len(getattr(event, "value", ""))
            weights[id(node)] = total - before
        return node

    composer.compose_node = compose_node
