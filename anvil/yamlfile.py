"""YAML from files that anyone may have written: safe types, bounded size, one-line errors."""

from __future__ import annotations

from typing import Any

MAX_DEPTH = 32
MAX_ALIASED = 100_000  # Nodes and characters that aliases may add to a document.


class YamlError(ValueError):
    """The text is not valid YAML."""


class YamlLimitError(YamlError):
    """The text nests too deeply, or its aliases expand too far."""


def load_yaml(text: str) -> Any:
    """Read one document. A repeated key is an error."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    yaml = YAML(typ="safe", pure=True)
    _bound(yaml)
    try:
        return yaml.load(text)
    except YamlLimitError:
        raise
    except MarkedYAMLError as error:
        # An unclosed quote is noticed at the end of the text, but the mistake is where it opens.
        mark = error.context_mark if "scanning" in (error.context or "") else error.problem_mark
        # The values of a repeated key may be secrets.
        problem = ", ".join(filter(None, (error.context, error.problem))).partition(" with value")[0]
        line = (mark or error.problem_mark).line + 1
    except ReaderError as error:
        line, problem = text.count("\n", 0, error.position) + 1, "control characters are not allowed"
    except Exception as error:  # Such as the date 2024-13-45, which ruamel leaves to datetime to reject.
        raise YamlError(f"a value is not valid: {_one_line(str(error))}") from None
    raise YamlError(f"line {line}: {_one_line(problem)}")


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]


def _bound(yaml: Any) -> None:
    """Weigh each node as it is composed, so that a bomb is refused before any of it is built."""
    from ruamel.yaml.events import AliasEvent

    composer, compose = yaml.composer, yaml.composer.compose_node
    composer.warn_double_anchors = False
    weights: dict[int, int] = {}
    depth = total = aliased = 0

    def compose_node(parent: Any, index: Any) -> Any:
        nonlocal depth, total, aliased
        event = yaml.parser.peek_event()
        line, before = event.start_mark.line + 1, total
        if depth == MAX_DEPTH:
            raise YamlLimitError(f"line {line}: nested more than {MAX_DEPTH} levels deep")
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
