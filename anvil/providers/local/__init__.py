"""The embedded model: llama.cpp's server, run as a child process.

Here is what both processes know. ``servers`` runs in Anvil's. ``child``, with all it imports, is the other.
"""

from __future__ import annotations

from importlib.util import find_spec

from anvil.core.values import Value

STARTER = "granite-4.0-350m"


def installed() -> bool:
    """Whether the ``local`` extra is present."""
    return all(find_spec(module) for module in ("gguf", "huggingface_hub", "numpy", "xllamacpp"))


class Progress(Value, frozen=True, tag=True):
    text: str


class LocalEndpoint(Value, frozen=True, tag=True):
    """A server that is ready. ``base_url`` ends in ``/v1``."""

    base_url: str
    api_key: str
    context_window: int


class Failed(Value, frozen=True, tag=True):
    cause: str


Message = Progress | LocalEndpoint | Failed
