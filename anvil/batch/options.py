"""Checks the flags that ``anvil batch`` and ``anvil worker`` share, and finds the secrets to hide."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import re
import sqlite3
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import msgspec

import anvil
from anvil.cli.launch import launch
from anvil.config.app_dirs import AppDirs
from anvil.config.settings import RUNTIME_OPTIONS, Settings
from anvil.core.redaction import Redactor
from anvil.processes.runner import ProcessRunner, run_key_command

N = TypeVar("N", int, float)

JOBS_FOR_A_PROCESS = 4
MAX_JOBS = 10_000
_FORM = "postgresql://USER:PASSWORD@HOST:PORT/NAME"

# As in a Git hook, these would lead the Git of every job to the user's repository. DBOS__ leads to its cloud.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class PoolOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How a command runs jobs. ``database_url`` is None for SQLite. ``runtime`` is from flags alone."""

    jobs: int
    processes: int
    database_url: str | None
    runtime: dict[str, Any]
    settings: Settings
    redact: Redactor  # It knows the keys of the config, the saved ones and the environment's secrets.


def pool_options(flags: Mapping[str, Any]) -> PoolOptions:
    """Check the flags and this machine. Raises ``UsageError`` and ``ConfigError``."""
    if not all(map(importlib.util.find_spec, ("dbos", "psutil"))):
        raise anvil.UsageError(
            f"`anvil {flags['command']}` needs the extra `batch`. In Anvil's clone: pip install '.[batch]'"
        )
    if sqlite3.sqlite_version_info < (3, 35):
        raise anvil.UsageError(
            f"A batch needs SQLite 3.35 or later. This Python has {sqlite3.sqlite_version}."
        )
    try:
        msgspec.json.encode([flags, os.getcwd()])
    except UnicodeError:
        raise anvil.UsageError("The flags and the current directory must be UTF-8 text.") from None
    for name in [name for name in os.environ if name.startswith("DBOS__") or name in _OF_ONE_REPOSITORY]:
        del os.environ[name]
    url = checked_url(flags["database"]) if "database" in flags else None
    processes = number(flags, "processes", int, 0 if url and flags["command"] == "batch" else 1)
    processes = 1 if processes is None else processes
    jobs = number(flags, "jobs", int, 1) or JOBS_FOR_A_PROCESS * processes
    runtime, settings = launch(flags)  # So a mistake is one error here, and not one for each job.
    runtime.close()
    if jobs > (most := min(settings.max_sessions * max(processes, 1), MAX_JOBS)):
        raise anvil.UsageError(f"At most {most:,} jobs can run at once. See --processes and --max-sessions.")
    return PoolOptions(
        jobs=jobs if processes else 0,
        processes=min(processes, jobs),
        database_url=url,
        runtime={name: value for name, value in flags.items() if name in RUNTIME_OPTIONS},
        settings=settings,
        redact=runtime.redact,
    )


def number(flags: Mapping[str, Any], name: str, kind: type[N], least: int) -> N | None:
    if name not in flags:
        return None
    with contextlib.suppress(ValueError):
        if least <= (value := kind(flags[name])) < math.inf:
            return value
    wanted = "a whole number" if kind is int else "a number"
    raise anvil.UsageError(f"--{name.replace('_', '-')} takes {wanted} of at least {least:g}.")


def command_keys(settings: Settings, runner: ProcessRunner, token: anvil.CancelToken) -> list[str]:
    """Run each ``api_key_command``, so that its key can be redacted where no model request has run it."""
    config = AppDirs.find(os.environ).config
    commands = filter(None, {provider.api_key_command for provider in settings.providers.values()})
    return [run_key_command(command, runner, config, token)[0] for command in commands]


def checked_url(url: str) -> str:
    """Check a URL without quoting it. ``PGPASSWORD`` moves into it, so that no job's command inherits it."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise anvil.UsageError(f"--database takes a URL of the form {_FORM}.")
    if not re.fullmatch(r"([^@/?]*@)?(\[[^]@]*\]|[^@/?:]*)(:\d{1,5})?(/[^@?]*)?(\?[^@]*)?", rest):
        raise anvil.UsageError(
            f"--database is not of the form {_FORM}. In a password, write @ as %40, / as %2F and ? as %3F."
        )
    url = f"postgresql+psycopg://{rest}"
    if (password := os.environ.pop("PGPASSWORD", None)) and not _passwords(url):
        url += f"{'&' if '?' in url else '?'}password={quote(password, safe='')}"
    return url


def without_password(text: str, url: str) -> str:
    for password in _passwords(url):
        text = text.replace(password, "***")
    return text


def environ_without(url: str) -> dict[str, str]:
    """Return the environment without any variable that holds the URL's password."""
    secrets = [form for each in _passwords(url) for form in (f":{each}@", f"password={each}")]
    return {
        name: value for name, value in os.environ.items() if not any(secret in value for secret in secrets)
    }


def _passwords(url: str) -> list[str]:
    """List the URL's passwords, both quoted and unquoted, the longest first."""
    written = re.findall(r"://[^@/:]*:([^@]+)@", url) + re.findall(r"[?&]password=([^&]+)", url)
    return sorted({*written, *map(unquote, written)}, key=len, reverse=True)
