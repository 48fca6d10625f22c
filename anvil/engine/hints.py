"""What the engine itself says to a model, and when. Pure."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from anvil.core.records import OutputSchema
from anvil.core.values import Hint, UserMessage


def last_turn() -> UserMessage:
    return hint("This is your last turn. Call no more tools: answer now with what you have found.")


def schema_wanted(output: OutputSchema) -> Hint:
    schema = msgspec.json.encode(output.schema).decode()
    return Hint(f"When you are done, answer with only JSON that fits this JSON Schema:\n{schema}")


def correction(errors: Sequence[str]) -> UserMessage:
    listed = "\n".join(f"- {error}" for error in errors)
    return hint(f"Your answer does not fit the JSON Schema:\n{listed}\nAnswer again, with only the JSON.")


def hint(text: str) -> UserMessage:
    return UserMessage((Hint(text),))
