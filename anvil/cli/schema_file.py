"""Reads and checks a response schema, so that a mistake in it is an error before any session opens."""

from __future__ import annotations

from typing import Any

import anvil
from anvil.config.parsing import load_json

MAX_FILE_CHARACTERS = 64 * 1024 * 1024


def read_schema(path: str) -> dict[str, Any]:
    """Raises ``UsageError``."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            return checked_schema(load_json(file.read(MAX_FILE_CHARACTERS)))
    except (OSError, ValueError) as error:
        raise anvil.UsageError(f"the schema {path}: {error}") from None


def checked_schema(schema: object) -> dict[str, Any]:
    """Raises ``UsageError``."""
    from anvil.prompts.structured_output import SchemaCheck

    return SchemaCheck("", schema).schema.schema
