"""The command line's flags. One that is not given is absent from the result, so that it overrides nothing."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import anvil

COMMANDS = {
    "agents": "list the agents in force and the skipped files",
    "models": "list the models that are available",
    "sessions": "list the stored sessions",
    "trace": "show the trace in FILE as a timeline",
}


def parse(argv: Sequence[str]) -> dict[str, Any]:
    parser = _parser()
    flags = vars(parser.parse_intermixed_args(argv))
    command, *rest = flags.pop("words", None) or [None]
    if command is not None and "prompt" in flags:
        parser.error(f"-p does not go with {command!r}. Put the whole prompt in quotes.")
    if command is not None and command not in COMMANDS:
        parser.error(f'{command!r} is no command. To run a prompt, write: anvil -p "PROMPT"')
    if len(rest) != (command == "trace"):
        parser.error(f"`anvil {command}` takes {'one FILE' if command == 'trace' else 'no arguments'}")
    for name in ("output_format", "response_schema", "resume", "timeout_secs"):
        if name in flags and "prompt" not in flags:
            parser.error(f"--{name.replace('_', '-')} needs -p")
    if "json" in flags and command in (None, "trace"):
        parser.error("--json needs a listing. With -p, use --output-format json.")
    if "html" in flags and command != "trace":
        parser.error("--html needs `anvil trace`")
    return {**flags, "command": command, "file": rest[0] if rest else None}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="anvil",
        usage="anvil [-p PROMPT | agents | models | sessions | trace FILE] [options]",
        description="A coding agent. With no command and no -p, it serves ACP on stdio.\n\ncommands:\n"
        + "\n".join(f"  {name:<22}{about}" for name, about in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print a listing as JSON")
    parser.add_argument("--html", metavar="OUT", help="write a trace's timeline as one self-contained page")
    add = parser.add_argument_group("one prompt").add_argument
    add("-p", "--prompt", help="run this prompt and exit; - reads it from stdin")
    add("--output-format", choices=("text", "json", "stream-json"))
    add("--response-schema", metavar="FILE", help="a JSON Schema that the answer must fit")
    add("--resume", metavar="ID", help="continue a stored session")
    add("--timeout-secs", type=float, metavar="N", help="cancel the prompt after this long")
    _add_settings(parser)
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"anvil {anvil.__version__}")

    add = parser.add_argument_group("model").add_argument
    add("--model", "--default-model", metavar="PROVIDER::NAME", help="also a provider alone, such as local")
    add("--reasoning-effort", metavar="LEVEL")
    add("--context-window", type=int, metavar="TOKENS")
    add("--max-turns", type=int, metavar="N", help="model requests for each prompt (default 0: no limit)")
    add("--llm-idle-timeout-secs", type=float, metavar="N", help="wait for a reply to start (default 300)")
    add("--llm-stall-timeout-secs", type=float, metavar="N", help="wait between its chunks (default 60)")
    add("--llm-retries", type=int, metavar="N", help="further attempts after a passing failure (default 3)")

    add = parser.add_argument_group("access").add_argument
    add("--cwd", metavar="DIR", help="the directory for -p and the listings")
    add("--add-dir", action="append", metavar="DIR", help="another directory that tools may use")
    add("--permission-mode", metavar="MODE", help="default, acceptEdits, readOnly or bypassPermissions")
    add("--allow", action="append", metavar="RULE", help="approve a tool, or commands as in 'Bash(pytest:*)'")
    add("--no-web", action="store_true", help="remove web_fetch and web_search")
    add("--no-bifrost", action="store_true", help="do not attach Bifrost")

    add = parser.add_argument_group("agents").add_argument
    add("--agents-dir", action="append", metavar="DIR", help="a folder of agents that win over all others")
    add("--plugin-dir", action="append", metavar="DIR", help="a plugin to load")
    add("--no-bundled-agents", action="store_true")
    add("--no-project-files", action="store_true", help="ignore the workspace's agents, skills and AGENTS.md")

    add = parser.add_argument_group("lanes").add_argument
    add("--max-parallel", type=int, metavar="N", help="reads and lanes in flight, 1 to 32 (default 6)")
    add("--lane-controls", action="store_true", help="show lanes live, and let each be cancelled or narrowed")
    add("--lane-timeout-secs", type=float, metavar="N", help="a deadline for every lane")
    add("--lane-token-budget", type=int, metavar="N", help="input plus output tokens for every lane")
    add("--worktree-lanes", action="store_true", help="offer lanes that edit private copies in parallel")

    add = parser.add_argument_group("sessions").add_argument
    add("--no-store", action="store_true", help="do not store sessions")
    add("--max-sessions", type=int, metavar="N", help="sessions open at once (default 2000)")
    add("--trace-jsonl", metavar="FILE", help="append a trace, as ANVIL_TRACE_JSONL does")
