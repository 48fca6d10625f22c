"""The child process: gets a model, serves it, and ends when its stdin closes, as it does with the parent.

Arguments: the folder of downloaded models, the context window (0 for the default), and the model's name.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import msgspec

from anvil.core.errors import ConfigError
from anvil.locks import file_lock, is_locked
from anvil.providers.local import STARTER, Failed, LocalEndpoint, Message, Progress

STARTER_REPO = f"ibm-granite/{STARTER}"
STARTER_REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
STARTER_FILES = ("config.json", "chat_template.jinja", "tokenizer.json", "model.safetensors")
STARTER_BYTES = 715_000_000
STARTER_CONTEXT_WINDOW = 16_384
CONTEXT_WINDOW = 32_768

# Such a name never means a local file, or a workspace could put its own model in place of the one named.
HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>(?:[^./][^/]*/)*[^/]+)")


class Library:
    """Turns a model's name into a whole GGUF file, in a folder that several processes may share."""

    def __init__(self, folder: Path, report: Callable[[str], None]) -> None:
        self._folder, self._report = folder, report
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
        from anvil.providers.local.hub import download, size_of

        size = size_of(repo, file, revision)
        self._need(size)
        return download(repo, file, revision, size, self._scratch, self._report)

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


@contextlib.contextmanager
def serve(model: Path, context_window: int, starter: bool) -> Iterator[LocalEndpoint]:
    """Run llama.cpp's HTTP server inside this process, on a free loopback port."""
    import xllamacpp  # type: ignore[import-untyped]

    key = secrets.token_urlsafe()
    params = xllamacpp.CommonParams()
    params.model.path = str(model)
    params.api_keys = [key]
    params.ui = False
    params.verbosity = 1  # Errors only.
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
    """The server's real window. llama.cpp grants no more than the model was trained for."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"{address}/props", headers={"Authorization": f"Bearer {key}"})
    with direct.open(request) as response:
        return int(json.load(response)["default_generation_settings"]["n_ctx"])


def main(folder: str, context_window: str, name: str) -> NoReturn:
    channel = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints belongs in the log.

    def send(message: Message) -> None:
        os.write(channel, msgspec.json.encode(message) + b"\n")

    def report(text: str) -> None:
        send(Progress(_line(text)))

    def end_with_parent() -> NoReturn:
        os.read(0, 1)
        library.abandon()
        os._exit(0)

    library = Library(Path(folder), report)
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        model = library.obtain(name)
        report(f"Loading {model.name}")
        with serve(model, int(context_window), starter=name == STARTER) as endpoint:
            send(endpoint)
            threading.Event().wait()
    except ConfigError as error:
        send(Failed(_line(str(error))))
    sys.exit(1)


def _line(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())


if __name__ == "__main__":
    main(*sys.argv[1:])
