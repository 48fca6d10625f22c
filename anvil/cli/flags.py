"""The command line's flags. One that is not given is absent from the result, so that it overrides nothing."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import anvil


def parse(argv: Sequence[str]) -> dict[str, Any]:
    parser = _parser()
    flags = vars(parser.parse_args(argv))
    if "prompt" in flags and flags["command"]:
        parser.error(f"-p does not go with `anvil {flags['command']}`")
    for name in ("output_format", "response_schema", "resume", "timeout_secs"):
        if name in flags and "prompt" not in flags:
            parser.error(f"--{name.replace('_', '-')} needs -p")
    return flags


def _parser() -> argparse.ArgumentParser:
    settings = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    _add_settings(settings)
    common: dict[str, Any] = {
        "parents": [settings],
        "argument_default": argparse.SUPPRESS,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        prog="anvil",
        usage="anvil [-p PROMPT | agents | models | sessions | trace FILE] [options]",
        description="A coding agent. With no command and no -p, it serves ACP on stdio.",
        **common,
    )
    add = parser.add_argument_group("one prompt").add_argument
    add("-p", "--prompt", help="run this prompt and exit; - reads it from stdin")
    add("--output-format", choices=("text", "json", "stream-json"))
    add("--response-schema", metavar="FILE", help="a JSON Schema that the answer must fit")
    add("--resume", metavar="ID", help="continue a stored session")
    add("--timeout-secs", type=float, metavar="N", help="cancel the prompt after this long")

    commands = parser.add_subparsers(dest="command", title="commands", metavar="", prog="anvil")
    for name, about in (
        ("agents", "list the agents in force and the skipped files"),
        ("models", "list the models that are available"),
        ("sessions", "list the stored sessions"),
    ):
        commands.add_parser(name, help=about, **common).add_argument("--json", action="store_true")
    trace = commands.add_parser("trace", help="show a trace as a timeline", **common)
    trace.add_argument("file", metavar="FILE")
    trace.add_argument("--html", metavar="OUT", help="write one self-contained page instead")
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
