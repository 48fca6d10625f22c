"""Checks a final answer against the JSON Schema that came with its prompt."""

from __future__ import annotations

import itertools
import re
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema
import msgspec
import referencing
import referencing.exceptions
import referencing.jsonschema
from jsonschema_specifications import REGISTRY as META_SCHEMAS  # type: ignore[import-untyped]

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, UsageError
from anvil.core.prompt import Converter, with_type
from anvil.core.records import OutputSchema
from anvil.core.values import StructuredOutput
from anvil.processes.runner import ProcessRunner

MAX_SCHEMA_BYTES = 256 * 1024
MAX_ERRORS = 10
PATTERN_SECS = 10


class SchemaCheck:
    """Judges answers against one schema. Implements ``OutputCheck``."""

    def __init__(
        self, name: str, schema: object, environ: Mapping[str, str] = {}, convert: Converter | None = None
    ) -> None:
        """Raises ``UsageError`` for an invalid schema. An answer fits only if ``convert`` takes it too."""
        self._convert = convert
        self._environ = environ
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

    def check(self, answer: str, token: CancelToken) -> StructuredOutput:
        """Judge an answer. Its value stays JSON data here, so that it can be stored and redacted."""
        output = self._validate(answer, token)
        trial = with_type(output, self._convert)
        return trial if trial.errors else output

    def _validate(self, answer: str, token: CancelToken) -> StructuredOutput:
        """Judge in a child process if there is a pattern, since a match holds the interpreter's lock."""
        if '"pattern":"' not in self._text and '"patternProperties":' not in self._text:
            return self._judge(answer)
        job = (self.schema, answer)
        finished = ProcessRunner(self._environ).run_module(__name__, job, token, PATTERN_SECS)
        if finished.code is None:
            slow = f"A pattern of the schema did not match the answer within {PATTERN_SECS} s."
            return StructuredOutput(self.schema.name, "validation_error", errors=(slow,))
        if finished.code:
            cause = finished.last_error_line
            raise AnvilError(f"The check of the answer ended with code {finished.code}. {cause}")
        return msgspec.json.decode(finished.stdout, type=StructuredOutput)

    def _judge(self, answer: str) -> StructuredOutput:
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
    checked: set[int] = set()
    targets = list(_targets(resource, META_SCHEMAS.resolver_with_root(resource), checked))
    while targets:  # A reference may lead to a part that no keyword marks as a schema.
        reference, target = targets.pop()
        if id(target.contents) in checked or reference.partition("#")[0] in META_SCHEMAS:
            continue
        try:
            kind.check_schema(target.contents)
        except jsonschema.SchemaError as error:
            raise ValueError(f"in {reference!r:.100}, {error.message:.300}") from None
        targets += _targets(dialect.create_resource(target.contents), target.resolver, checked)
    return kind(schema, registry=referencing.Registry())  # Unlike the default, this one fetches nothing.


def _targets(resource: referencing.Resource[Any], resolver: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Look up each reference in a schema, and add the identity of each of its parts to ``seen``."""
    seen.add(id(resource.contents))
    if isinstance(resource.contents, dict):
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(reference := resource.contents.get(keyword), str):
                yield reference, resolver.lookup(reference)
    for child in resource.subresources():
        yield from _targets(child, resolver.in_subresource(child), seen)


def _unfenced(answer: str) -> str:
    text = answer.strip().removeprefix("\ufeff")
    opening = re.match(r"(`{3,}+|~{3,}+)[ \t]*+(?:[A-Za-z][\w-]*+(?=\s|[\[{]))?", text)
    return text[opening.end() :].removesuffix(opening[1]) if opening and text.endswith(opening[1]) else text


if __name__ == "__main__":
    signal.alarm(2 * PATTERN_SECS)  # In case its parent is killed.
    wanted, given = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[OutputSchema, str])
    sys.stdout.buffer.write(msgspec.json.encode(SchemaCheck(wanted.name, wanted.schema)._judge(given)))
