"""Runs llama.cpp's HTTP server inside this process, on a free loopback port."""

from __future__ import annotations

import contextlib
import json
import secrets
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from anvil.providers.local.names import LocalEndpoint

CONTEXT_WINDOW = 32_768
STARTER_CONTEXT_WINDOW = 16_384
LOG_ERRORS_ONLY = 1


@contextlib.contextmanager
def serve(model: Path, context_window: int, starter: bool) -> Iterator[LocalEndpoint]:
    import xllamacpp  # type: ignore[import-untyped]

    key = secrets.token_urlsafe()
    params = xllamacpp.CommonParams()
    params.model.path = str(model)
    params.api_keys = [key]
    params.ui = False
    params.verbosity = LOG_ERRORS_ONLY
    params.n_ctx = context_window or (STARTER_CONTEXT_WINDOW if starter else CONTEXT_WINDOW)
    # Lanes take turns. Slots would split one window between them, and make each answer depend on which
    # others were in its batch. The prompt cache spares a lane from reading its history again.
    params.n_parallel = 1
    if starter:
        params.cache_ram_mib = 1024
        params.sampling.temp = 0
        params.n_predict = 2048  # It can repeat itself without end.
    try:
        server = xllamacpp.Server(params)
    except RuntimeError:  # The cause is in the log.
        sys.exit(f"llama.cpp cannot load {model}")
    address = server.listening_address
    yield LocalEndpoint(f"{address}/v1", key, _granted_window(address, key))


def _granted_window(address: str, key: str) -> int:
    """llama.cpp grants no more than the model was trained for."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"{address}/props", headers={"Authorization": f"Bearer {key}"})
    with direct.open(request) as response:
        return int(json.load(response)["default_generation_settings"]["n_ctx"])
