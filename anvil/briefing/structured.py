"""Checks a final answer against the JSON Schema that came with its prompt."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import jsonschema
import msgspec
import referencing
import referencing.exceptions
import referencing.jsonschema
from jsonschema_specifications import REGISTRY as META_SCHEMAS  # type: ignore[import-untyped]

from actors.events import StructuredOutput
from actors.model import OutputSchema
from actors.records import Hint
from anvil.errors import UsageError

MAX_SCHEMA_BYTES = 256 * 1024
MAX_ERRORS = 10


class SchemaCheck:
    def __init__(self, name: str, schema: object) -> None:
        """Raises ``UsageError`` for a schema that is itself invalid."""
        if not isinstance(schema, dict) or not isinstance(name, str):
            raise UsageError("The response schema must be a JSON object, and its name text.")
        try:
            self._text = msgspec.json.encode(schema).decode()
            if len(self._text) > MAX_SCHEMA_BYTES:
                raise ValueError(f"it is over {MAX_SCHEMA_BYTES // 1024} KiB")
            self.schema = OutputSchema(name, msgspec.json.decode(self._text))
            self._validator = _validator(self.schema.schema)
        except jsonschema.SchemaError as error:
            raise UsageError(
                f"The response schema is invalid at {error.json_path}: {error.message:.300}"
            ) from None
        except referencing.exceptions.Unresolvable as error:
            raise UsageError(
                f"The response schema's $ref {error.ref!r} is not within it. Remote ones are never fetched."
            ) from None
        except RecursionError:
            raise UsageError("The response schema is nested too deeply.") from None
        except (TypeError, ValueError) as error:
            raise UsageError(f"The response schema is invalid: {error}.") from None

    @property
    def hint(self) -> Hint:
        return Hint(f"When you are done, answer with only JSON that fits this JSON Schema:\n{self._text}")

    def check(self, answer: str) -> StructuredOutput:
        try:
            value = msgspec.json.decode(_unfenced(answer))
            found = itertools.islice(self._validator.iter_errors(value), MAX_ERRORS)
            errors = [f"{error.json_path}: {error.message:.300}" for error in found]
        except msgspec.DecodeError as error:
            errors = [f"The answer is not JSON: {error}"]
        except RecursionError:
            errors = ["The answer is nested too deeply, or the schema refers to itself without end."]
        if errors:
            return StructuredOutput(self.schema.name, "validation_error", errors=tuple(errors))
        return StructuredOutput(self.schema.name, "success", value)


def _validator(schema: dict[str, Any]) -> jsonschema.protocols.Validator:
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("$schema must be text")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    kind.check_schema(schema)
    dialect = referencing.jsonschema.specification_with(kind.META_SCHEMA["$schema"])
    resource = dialect.create_resource(schema)
    for resolver, reference in _references(resource, META_SCHEMAS.resolver_with_root(resource)):
        resolver.lookup(reference)
    return kind(schema, registry=referencing.Registry())  # Unlike the default, this one fetches nothing.


def _references(resource: referencing.Resource[Any], resolver: Any) -> Iterator[tuple[Any, str]]:
    if isinstance(resource.contents, dict) and isinstance(reference := resource.contents.get("$ref"), str):
        yield resolver, reference
    for child in resource.subresources():
        yield from _references(child, resolver.in_subresource(child))


def _unfenced(answer: str) -> str:
    text = answer.strip().removeprefix("\ufeff")
    opening = re.match(r"(`{3,}+|~{3,}+)[ \t]*+(?:[A-Za-z][\w-]*+(?=\s|[\[{]))?", text)
    return text[opening.end() :].removesuffix(opening[1]) if opening and text.endswith(opening[1]) else text
