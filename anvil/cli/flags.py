"""The commands and flags of ``anvil``, and the reading of its command line.

There is one parser for all commands, so a flag may stand before or after its command. A flag that is not
given is absent from the result, so that it overrides nothing.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

import anvil
from anvil.config.settings import DEFAULTS, ONE_PROMPT, SETTINGS

MAX_INSTRUCTIONS = 1_000_000
_FOR_ONE_PROMPT = [name for name, setting in SETTINGS.items() if setting.group == ONE_PROMPT]


class CliCommand(msgspec.Struct, frozen=True):
    """A command. Its ``handler`` is a ``module:function``, which is imported only when it is run.

    That takes the flags, with each of ``arguments`` among them in lower case.
    """

    help: str
    handler: str
    arguments: tuple[str, ...] = ()  # One in square brackets may be left out.
    flags: tuple[str, ...] = ()  # Those that it takes of RUN_FLAGS and of the settings for one prompt.
    details: str | None = None  # For a command with a --help of its own, the module whose HELP ends that.


class RunFlag(msgspec.Struct, frozen=True):
    """A flag about one run, which the config cannot set. Without a ``metavar`` it is a switch.

    A ``metavar`` in square brackets may be left out, and the flag's value is then None.
    """

    help: str
    metavar: str | None = None
    repeats: bool = False


SERVE = CliCommand("serve ACP on stdio", "anvil.cli.serve:serve")
PROMPT = CliCommand(
    "run this prompt and exit; - reads it from stdin",
    "anvil.cli.headless:run_prompt",
    flags=("resume", "continue", "fork", "attach"),
)
_POOL_FLAGS = ("jobs", "processes", "database")
_JOB_FLAGS = ("out", "only", "limit", "retry_failed")
_BRANCH_FLAGS = ("branch", "push", "after_push", "retry_after_push")
_BUDGET_FLAGS = ("requests_per_minute", "max_total_cost_usd")
_LISTING = "anvil.cli.listings:show_listing"
COMMANDS = {
    "agents": CliCommand("list the agents in force and the skipped files", _LISTING, flags=("json",)),
    "batch": CliCommand(
        "run the jobs in FILE, or go on with them",
        "anvil.batch.batch_command:run_batch",
        ("FILE",),
        (*_JOB_FLAGS, *_BRANCH_FLAGS, *_BUDGET_FLAGS, *_POOL_FLAGS, "response_schema", "timeout_secs"),
        "anvil.batch.job_file",
    ),
    "chat": CliCommand(
        "talk in the terminal",
        "anvil.cli.chat.screen:run_chat",
        ("[PROMPT]",),
        ("resume", "continue", "fork"),
    ),
    "doctor": CliCommand(
        "show what is in force here, and what is ignored", "anvil.cli.set_up:show_findings", flags=("json",)
    ),
    "login": CliCommand("save a provider's API key", "anvil.cli.set_up:login", ("[PROVIDER]",)),
    "logout": CliCommand("remove a saved key", "anvil.cli.set_up:logout", ("PROVIDER",)),
    "mcp": CliCommand("log in to an MCP server, or out", "anvil.cli.set_up:mcp", ("login|logout", "NAME")),
    "models": CliCommand("list the models that are available", _LISTING, flags=("json",)),
    "report": CliCommand(
        "show the jobs of the batch in DIR", "anvil.batch.report:show_report", ("DIR",), ("html",)
    ),
    "sessions": CliCommand("list the stored sessions", _LISTING, flags=("json",)),
    "show": CliCommand(
        "print a stored session", "anvil.cli.show.command:show_session", ("ID",), ("lanes", "json", "html")
    ),
    "trace": CliCommand(
        "show the trace in FILE as a timeline", "anvil.cli.trace:show_trace", ("FILE",), ("html",)
    ),
    "worker": CliCommand(
        "run the jobs of batches elsewhere", "anvil.batch.pool:run_worker", flags=_POOL_FLAGS
    ),
    "trust": CliCommand(
        "review the allow rules, hooks and servers here",
        "anvil.cli.set_up:give_trust",
        flags=("yes", "forget"),
    ),
}
RUN_FLAGS = {
    "yes": RunFlag("with trust, do not ask"),
    "forget": RunFlag("with trust, withdraw it"),
    "resume": RunFlag(
        "go on with a stored session; the start of its id is enough. The chat can list them", "[ID]"
    ),
    "continue": RunFlag("go on with the latest session of this directory"),
    "fork": RunFlag("with --resume or --continue, go on in a copy of that session"),
    "attach": RunFlag("with -p, add a text file or an image; - takes piped text", "FILE", repeats=True),
    "lanes": RunFlag("show each lane's transcript too"),
    "json": RunFlag("print a listing or a session as JSON"),
    "html": RunFlag("write a session, a trace or a report as one self-contained page", "OUT"),
    "out": RunFlag("the folder for a batch's results", "DIR"),
    "only": RunFlag("run only this job of a batch, and leave the rest pending", "ID", repeats=True),
    "limit": RunFlag("run only the next N jobs of a batch", "N"),
    "branch": RunFlag("land a batch's jobs on this branch, one commit each", "NAME"),
    "push": RunFlag("push each branch of a batch to its repository"),
    "after_push": RunFlag("run this after each push, in a checkout of the branch", "COMMAND"),
    "retry_after_push": RunFlag("run it again where it failed or was cut short"),
    "retry_failed": RunFlag("run a batch's failed jobs again"),
    "jobs": RunFlag("jobs of a batch at once on this machine (default 4 for each process)", "N"),
    "processes": RunFlag("processes to spread them over (default 1)", "N"),
    "requests_per_minute": RunFlag("space a batch's model requests evenly", "N"),
    "max_total_cost_usd": RunFlag("dollars for a whole batch; the rest of it stays pending", "N"),
    "database": RunFlag("the Postgres that a batch shares with its workers", "URL"),
}


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Fit the help to the terminal only now, since asking for its width imports shutil."""
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        """Hide passwords, since the message quotes what is unknown, which may be a URL with one."""
        super().error(re.sub(r"(://[^:/\s]*:)\S*@|(password=)[^&\s']*", r"\1\2***", message))


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """Return the flags, the command's arguments, its name as ``command`` and its ``handler``."""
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
    """Add the flags of the settings. ``load_settings`` checks their values, as it does the config's."""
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
    """Read ``@FILE``. Only the flag does that: text that a program passes never names a file."""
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
    """Read an int or a float. argparse names this function in its error."""
    try:
        return int(text)
    except ValueError:
        return float(text)
