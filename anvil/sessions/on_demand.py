"""Puts off the making of something costly until it is needed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from anvil.core.errors import ClosedError

T = TypeVar("T")


class OnDemand(Generic[T]):
    """A service that is made by the first thread that calls it, and never after ``close``."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], object] | None = None) -> None:
        self._make, self._close = make, close
        self._lock = threading.Lock()
        self._value: T | None = None
        self._closed = False

    def __call__(self) -> T:
        with self._lock:
            if self._value is None:
                if self._closed:
                    raise ClosedError("The runtime is closed.")
                self._value = self._make()
            return self._value

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._close and self._value is not None:
            self._close(self._value)
