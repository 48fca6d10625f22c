"""The commands of ``anvil``, and the flags that are no settings. Each handler is imported only when run."""

from __future__ import annotations

import msgspec


class CliCommand(msgspec.Struct, frozen=True):
    """``handler`` is ``module:function``. It takes the flags, with each of ``arguments`` in lower case."""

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
_BRANCH_FLAGS = ("branch", "push", "after_push", "retry_after_push")
_BATCH_FLAGS = (
    "out",
    "only",
    "limit",
    "retry_failed",
    *_BRANCH_FLAGS,
    "requests_per_minute",
    "max_total_cost_usd",
)
COMMANDS = {
    "agents": CliCommand(
        "list the agents in force and the skipped files", "anvil.cli.listings:show_listing", flags=("json",)
    ),
    "batch": CliCommand(
        "run the jobs in FILE, or go on with them",
        "anvil.batch.batch_command:run_batch",
        ("FILE",),
        (*_BATCH_FLAGS, *_POOL_FLAGS, "response_schema", "timeout_secs"),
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
    "models": CliCommand(
        "list the models that are available", "anvil.cli.listings:show_listing", flags=("json",)
    ),
    "report": CliCommand(
        "show the jobs of the batch in DIR", "anvil.batch.report:show_report", ("DIR",), ("html",)
    ),
    "sessions": CliCommand("list the stored sessions", "anvil.cli.listings:show_listing", flags=("json",)),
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
