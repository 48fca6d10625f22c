"""Shortens the start of Anvil's own process. A program that embeds Anvil gets none of this."""

from __future__ import annotations

import gc
import sys
import threading


class _NoHttpxCommandLine:
    """An import hook that keeps click from httpx, and from nothing else.

    Where httpx finds click it imports a command line of its own, with rich and pygments, which is slow.
    """

    def __init__(self) -> None:
        self._importing_thread: int | None = None

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "httpx":
            self._importing_thread = threading.get_ident()
        elif name == "click" and "httpx" in sys.modules and self._importing_thread == threading.get_ident():
            self._importing_thread = None
            raise ImportError(name)


def begin() -> None:
    sys.meta_path.insert(0, _NoHttpxCommandLine())
    gc.disable()


def end() -> None:
    """What has been imported by now stays for good, so the garbage collector need never look at it."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
