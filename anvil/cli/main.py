"""The entry point. It imports nothing until the process is set up for a quick start."""

from __future__ import annotations

from typing import NoReturn

from anvil.cli import start_up


def main() -> NoReturn:
    start_up.begin()
    from anvil.cli.run_command import run_and_exit

    run_and_exit()
