"""The ``anvil`` command. It reaches the engine only through the public API."""
