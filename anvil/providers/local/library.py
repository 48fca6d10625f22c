"""Turns a model's name into a whole GGUF file on this machine."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from anvil.core.errors import ConfigError
from anvil.locks import file_lock, is_locked
from anvil.providers.local.names import STARTER

STARTER_REPO = f"ibm-granite/{STARTER}"
STARTER_REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
STARTER_FILES = ("config.json", "chat_template.jinja", "tokenizer.json", "model.safetensors")
STARTER_BYTES = 715_000_000

# Such a name never means a local file, or a workspace could put its own model in place of the one named.
HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>(?:[^./][^/]*/)*[^/]+)")


class Library:
    """The folder of downloaded models, which several processes may share."""

    def __init__(self, folder: Path, report: Callable[[str], None]) -> None:
        self._folder = folder
        self._report = report
        self._scratch = folder / f".partial-{secrets.token_hex(8)}"

    def obtain(self, name: str) -> Path:
        try:
            if name == STARTER:
                return self._cached(f"{STARTER}-{STARTER_REVISION[:8]}.gguf", self._make_starter)
            if not name.lower().endswith(".gguf"):
                raise ConfigError(
                    f"Unknown local model {name!r}. Use {STARTER}, PATH.gguf or OWNER/REPO/FILE.gguf."
                )
            if hub := HUB_NAME.fullmatch(name):
                return self._cached(name, lambda: self._download(hub["repo"], hub["file"], "main"))
            return _checked(Path(os.path.expanduser(name)).absolute(), name)
        except OSError as error:
            raise ConfigError(f"Cannot get the local model {name}: {error}") from None

    def abandon(self) -> None:
        """Remove what this process has half written."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _cached(self, name: str, make: Callable[[], Path]) -> Path:
        target = self._folder / name
        if target.exists():
            return target
        self._folder.mkdir(parents=True, exist_ok=True)
        if is_locked(self._folder / ".lock"):
            self._report("Waiting for another process to finish its download")
        with file_lock(self._folder / ".lock"):
            if not target.exists():
                self._add(target, make)
        return target

    def _add(self, target: Path, make: Callable[[], Path]) -> None:
        for leftover in self._folder.glob(".partial-*"):  # Of a process that was killed.
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            made = _checked(make(), target.name)
            with made.open("rb") as file:
                os.fsync(file.fileno())
            target.parent.mkdir(parents=True, exist_ok=True)
            made.replace(target)
        finally:
            self.abandon()

    def _make_starter(self) -> Path:
        from anvil.providers.local.granite import repack

        self._need(2 * STARTER_BYTES)
        for file in STARTER_FILES:
            self._download(STARTER_REPO, file, STARTER_REVISION)
        self._report(f"Converting {STARTER}")
        repack(self._scratch, made := self._scratch / "model.gguf")
        return made

    def _download(self, repo: str, file: str, revision: str) -> Path:
        from anvil.providers.local.hub import HubFile

        remote = HubFile(repo, file, revision)
        self._need(remote.size)
        return remote.download(self._scratch, self._report)

    def _need(self, size: int) -> None:
        if (free := shutil.disk_usage(self._folder).free) < size:
            raise ConfigError(
                f"Not enough disk space in {self._folder}: "
                f"the model needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free."
            )


def _checked(path: Path, name: str) -> Path:
    if not path.is_file():
        raise ConfigError(f"No such model file: {path}")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ConfigError(f"{name} is not a GGUF file.")
    return path
