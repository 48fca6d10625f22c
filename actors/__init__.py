"""Anvil's engine: sessions, step dispatchers and workers. Internal; programs import ``anvil``.

The engine reaches the world only through the protocols in ``ports``. docs/architecture.rst follows one
prompt through it.
"""
