"""Reads the command line. A flag that is not given is absent from the result, so that it overrides nothing.

There is one parser for all commands, so a flag may stand before or after its command.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import anvil
from anvil.cli.commands import COMMANDS, PROMPT, RUN_FLAGS, SERVE, CliCommand
from anvil.config.settings import DEFAULTS, ONE_PROMPT, SETTINGS

MAX_INSTRUCTIONS = 1_000_000
_FOR_ONE_PROMPT = [name for name, setting in SETTINGS.items() if setting.group == ONE_PROMPT]


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Only help needs the terminal's width, and asking for that imports shutil."""
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        """It quotes what it does not know, which may be a URL with a password."""
        super().error(re.sub(r"(://[^:/\s]*:)\S*@|(password=)[^&\s']*", r"\1\2***", message))


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """The flags, the command's arguments, its name as ``command`` and its ``handler``."""
    parser = _parser()
    if {"-h", "--help"}.intersection(argv):
        _show_own_help(next((word for word in argv if word in COMMANDS), ""), parser)
    flags = vars(parser.parse_intermixed_args(argv))
    name, *words = flags.pop("words", None) or [None]
    if name is not None and "prompt" in flags:
        parser.error(f"-p does not go with {name!r}. Put the whole prompt in quotes.")
    if name is not None and name not in COMMANDS:
        parser.error(f'{name!r} is no command. To run a prompt, write: anvil -p "PROMPT"')
    command = COMMANDS[name] if name else PROMPT if "prompt" in flags else SERVE
    names = [argument.strip("[]").lower() for argument in command.arguments]
    if not sum(not each.startswith("[") for each in command.arguments) <= len(words) <= len(names):
        parser.error(f"`anvil {name}` takes {' '.join(command.arguments) or 'no arguments'}")
    for flag in (*RUN_FLAGS, *_FOR_ONE_PROMPT):
        if flag in flags and not _takes(command, flag):
            takers = {"-p": PROMPT, **{f"`anvil {name}`": other for name, other in COMMANDS.items()}}
            needed = " or ".join(usage for usage, taker in takers.items() if _takes(taker, flag))
            advice = ". With -p, use --output-format json." if flag == "json" else ""
            parser.error(f"{_spelled(flag)} needs {needed}{advice}")
    if "fork" in flags and not {"resume", "continue"} & flags.keys():
        parser.error("--fork needs --resume or --continue")
    if command is PROMPT and flags.get("resume", "") is None:
        parser.error("With -p, --resume needs an ID. `anvil sessions` lists them.")
    arguments = dict(zip(names, words, strict=False))
    return {**flags, **arguments, "command": name, "handler": command.handler}


def _show_own_help(name: str, whole: argparse.ArgumentParser) -> None:
    """Exit with the help of one command, if it has any."""
    if (command := COMMANDS.get(name)) and command.details:
        import importlib

        parser = _Parser(
            usage=f"anvil {name} {' '.join(command.arguments)} [options]",
            description=f"{command.help[0].upper()}{command.help[1:]}.",
            epilog=importlib.import_module(command.details).HELP,
            add_help=False,
        )
        actions = {action.dest: action for action in whole._actions}
        for flag in command.flags:
            parser._add_action(actions[flag])
        parser.print_help()
        parser.exit()


def _takes(command: CliCommand, flag: str) -> bool:
    return flag in command.flags or (command is PROMPT and flag in _FOR_ONE_PROMPT)


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    listed = (
        f"  {' '.join((name, *command.arguments)):<24}{command.help}" for name, command in COMMANDS.items()
    )
    parser = _Parser(
        prog="anvil",
        usage="anvil [-p PROMPT | COMMAND] [options]",
        description="A coding agent. With no command and no -p, it serves ACP on stdio.\n\ncommands:\n"
        + "\n".join(listed),
        formatter_class=functools.partial(argparse.HelpFormatter, width=80),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"anvil {anvil.__version__}")
    parser.add_argument("-p", "--prompt", help=PROMPT.help)
    for name, flag in RUN_FLAGS.items():
        form: dict[str, Any] = {"metavar": flag.metavar} if flag.metavar else {"action": "store_true"}
        if flag.metavar and flag.metavar.startswith("["):
            form = {"metavar": flag.metavar.strip("[]"), "nargs": "?"}
        if flag.repeats:
            form["action"] = "append"
        parser.add_argument(_spelled(name), help=flag.help, **form)
    _add_settings(parser)
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """``load_settings`` checks their values, as it does those of the config."""
    with_flags = (item for item in SETTINGS.items() if item[1].group)
    for title, settings in itertools.groupby(with_flags, lambda item: item[1].group):
        group = parser.add_argument_group(title)
        for name, setting in settings:
            default = getattr(DEFAULTS, name)
            form: dict[str, Any] = {"metavar": setting.metavar}
            if isinstance(default, bool):
                form = {"action": "store_true"}
            elif isinstance(default, tuple):
                form["action"] = "append"
            elif setting.metavar in ("N", "TOKENS"):
                form["type"] = number
            elif name == "instructions":
                form["type"] = _text_or_file
            group.add_argument(_spelled(name), *setting.aliases, help=setting.help, **form)


def _text_or_file(given: str) -> str:
    """Only the flag reads ``@FILE``. Text that a program passes to the library never names a file."""
    if not given.startswith("@"):
        return given
    try:
        with open(os.path.expanduser(given[1:]), encoding="utf-8-sig") as file:
            text = file.read(MAX_INSTRUCTIONS + 1)
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{given[1:]!r} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{given[1:]!r:.200} cannot be read: {error.strerror}.") from None
    if not text.strip() or len(text) > MAX_INSTRUCTIONS:
        raise argparse.ArgumentTypeError(f"{given[1:]!r} must hold 1 to {MAX_INSTRUCTIONS:,} characters.")
    return text


def number(text: str) -> float:
    """argparse names this function in its error."""
    try:
        return int(text)
    except ValueError:
        return float(text)
