"""The keys and tokens that ``anvil login`` and ``anvil mcp login`` save, in one file that is its owner's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from anvil.core.errors import ConfigError
from anvil.locks import file_lock


class ServerLogin(msgspec.Struct, omit_defaults=True):
    """What is known of the login to one MCP server."""

    tokens: str | None = None  # In the ``mcp`` package's own format.
    secrets: tuple[str, ...] = ()  # Those in ``tokens``, so that hiding them needs no import of the package.
    name: str = ""  # What the session that last needed a login called the server.
    challenge: dict[str, str] = {}  # What the server demanded then.


class Credentials(msgspec.Struct, omit_defaults=True):
    """All that is saved: ``keys`` by provider, and ``servers`` by URL."""

    keys: dict[str, str] = {}
    servers: dict[str, ServerLogin] = {}


class CredentialFile:
    """The file of credentials, for any thread or process. Without a ``folder`` it keeps nothing.

    ``hide`` is given every key and token before ``read`` gives it to anyone else.
    """

    def __init__(self, folder: Path | None, hide: Callable[[list[str]], object] | None = None) -> None:
        self._path = folder and folder / "credentials.json"
        self._hide = hide
        self._latest: tuple[object, Credentials] = None, Credentials()

    def read(self) -> Credentials:
        """The same object for as long as the file is unchanged, at the cost of one ``stat``."""
        try:
            status = os.stat(self._path or "")
            version: object = status.st_ino, status.st_mtime_ns, status.st_size
        except OSError:
            version = None
        if version != self._latest[0]:
            saved = self._load()
            if self._hide:
                tokens = (each for login in saved.servers.values() for each in login.secrets)
                self._hide([*saved.keys.values(), *tokens])
            self._latest = version, saved
        return self._latest[1]

    @contextlib.contextmanager
    def changing(self) -> Iterator[Credentials]:
        """Yields a copy to change, and then saves it whole. Other writers wait."""
        if self._path is None:
            yield Credentials()
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with file_lock(self._path.parent):
                credentials = self._load()
                before = msgspec.json.encode(credentials)
                yield credentials
                if (after := msgspec.json.encode(credentials)) != before:
                    _replace(self._path, msgspec.json.format(after))
        except OSError as error:
            raise ConfigError(f"{self._path} cannot be written: {error.strerror}.") from None
        self.read()

    def _load(self) -> Credentials:
        try:
            text = self._path.read_text("utf-8-sig") if self._path else ""
            return msgspec.json.decode(text.strip() or "{}", type=Credentials)
        except (FileNotFoundError, NotADirectoryError):
            return Credentials()
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise ConfigError(f"{self._path} cannot be read ({error}). Delete it and log in again.") from None


def _replace(path: Path, content: bytes) -> None:
    import tempfile

    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # Its mode is 0600.
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
