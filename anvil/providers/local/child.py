"""The child process: gets a model, serves it, and ends when its stdin closes, as it does with the parent.

Arguments: the folder of downloaded models, the context window (0 for the default), and the model's name.
"""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

import msgspec

from anvil.core.errors import ConfigError
from anvil.providers.local.library import Library
from anvil.providers.local.llama import serve
from anvil.providers.local.names import STARTER, Failed, Message, Progress


def main(folder: str, context_window: str, name: str) -> NoReturn:
    channel = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints belongs in the log.

    def send(message: Message) -> None:
        os.write(channel, msgspec.json.encode(message) + b"\n")

    def report(text: str) -> None:
        send(Progress(_line(text)))

    library = Library(Path(folder), report)
    threading.Thread(target=_end_with_parent, args=(library,), daemon=True).start()
    try:
        model = library.obtain(name)
        report(f"Loading {model.name}")
        with serve(model, int(context_window), starter=name == STARTER) as endpoint:
            send(endpoint)
            threading.Event().wait()
    except ConfigError as error:
        send(Failed(_line(str(error))))
    sys.exit(1)


def _end_with_parent(library: Library) -> NoReturn:
    os.read(0, 1)
    library.abandon()
    os._exit(0)


def _line(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())


if __name__ == "__main__":
    main(*sys.argv[1:])
