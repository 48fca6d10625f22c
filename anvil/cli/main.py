"""The entry point. The garbage collector is off while Anvil is imported, for a quick start."""

import gc


def main() -> None:
    gc.disable()
    from anvil.cli.run_command import run_and_exit

    run_and_exit()
