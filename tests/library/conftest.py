import contextlib

import pytest

import anvil


@pytest.fixture
def open_session(repo):
    """Opens a session on ``repo``, in a runtime of its own that is closed after the test."""
    with contextlib.ExitStack() as runtimes:

        def start(model=None, *, sink=None, **options):
            options = {"permission_mode": "bypassPermissions", "no_bifrost": True, **options}
            runtime = runtimes.enter_context(anvil.Runtime(model=model, **options))
            return runtime.new_session(repo, sink=sink)

        yield start
