"""Checks the arguments of the public API, so that a wrong one fails at the call that passed it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, get_args

from anvil.config.settings import StrPath
from anvil.core.errors import ConfigError, UsageError
from anvil.core.results import storable
from anvil.core.tool import PermissionMode

T = TypeVar("T")


@contextlib.contextmanager
def from_an_argument(it_is: bool = True) -> Iterator[None]:
    """A setting that would be a ``ConfigError`` in the config is a ``UsageError`` as an argument."""
    try:
        yield
    except ConfigError as error:
        raise (UsageError(str(error)) if it_is else error) from None


def check_keywords(given: Mapping[str, object], known: Collection[str]) -> None:
    for name in given.keys() - set(known):
        raise UsageError(f"There is no option {name!r}. The options are {', '.join(known)}.")


def checked_list(items: Iterable[T], name: str) -> list[T]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UsageError(f"{name} must be a list.")
    return list(items)


def checked_mode(mode: PermissionMode) -> PermissionMode:
    if mode not in get_args(PermissionMode):
        raise UsageError(
            f"{mode!r:.40} is no permission mode. They are {', '.join(get_args(PermissionMode))}."
        )
    return mode


def checked_id(session_id: str) -> str:
    if not isinstance(session_id, str) or storable(session_id) != session_id:
        raise UsageError(f"A session's id is text, not {session_id!r:.80}.")
    return session_id


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (type(timeout) in (int, float) and timeout >= 0):
        raise UsageError(f"timeout must be a number of seconds, or None, not {timeout!r:.40}.")
    return timeout and min(timeout, threading.TIMEOUT_MAX)


def checked_directory(path: StrPath) -> Path:
    if not os.path.isdir(real := resolved(path)):
        raise UsageError(f"{os.fspath(path)!r:.300} is not a directory.")
    return real


def resolved(path: StrPath) -> Path:
    try:
        return Path(os.path.realpath(path))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{path!r:.300} is no usable path: {error}") from None
