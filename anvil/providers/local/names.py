"""What can be known of the embedded model without loading any of it."""

from importlib.util import find_spec

STARTER = "granite-4.0-350m"


def installed() -> bool:
    """Whether the ``local`` extra is present."""
    return all(find_spec(module) for module in ("gguf", "huggingface_hub", "numpy", "xllamacpp"))
