"""Runs every Git command of ours, so that no repository can make one run a program or reach the network."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.processes.child import Sink
from anvil.processes.runner import ProcessRunner

TIMEOUT_SECS = 30

NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}

_INHERITED = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_ENVIRON = {
    "GIT_ALLOW_PROTOCOL": "",  # Stops the fetch of a partial clone where Git predates the next variable.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "LANGUAGE": "en",
    "LC_ALL": "C.UTF-8",
}
_CONFIG = {
    "safe.bareRepository": "explicit",
    # These run programs.
    "core.fsmonitor": "",
    "core.hooksPath": os.devnull,
    "log.showSignature": "false",
    "maintenance.auto": "false",
    "gc.auto": "0",
    # These enter submodules, whose own config we have not seen.
    "submodule.recurse": "false",
    "status.submoduleSummary": "false",
    "diff.submodule": "short",
    # This hides changes.
    "core.ignoreStat": "false",
    # These write.
    "diff.autoRefreshIndex": "false",
    "index.sparse": "false",
    # These read any file, or follow one out of the paths asked for.
    "diff.orderFile": os.devnull,
    "mailmap.file": os.devnull,
    "mailmap.blob": "",
    "log.follow": "false",
    # These change the form of the output.
    "color.ui": "false",
    "color.diff": "false",
    "color.grep": "false",
    "color.status": "false",
    "core.quotePath": "false",
    "diff.mnemonicPrefix": "false",
    "diff.noprefix": "false",
    "diff.relative": "false",
    "grep.fullName": "false",
    "status.relativePaths": "true",
}
_DIFF_FLAGS = ("--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty")
_FLAGS = {  # For settings that only a flag turns off.
    "blame": ("--no-textconv", "--no-ignore-revs-file"),
    "status": ("--ignore-submodules=dirty",),
    **dict.fromkeys(("diff", "diff-files", "diff-index", "diff-tree", "log", "show"), _DIFF_FLAGS),
}
_NO_FILTER = {"clean": "", "smudge": "", "process": "", "required": "false"}
_ANY_FILE = "/anvil-probe"


class Git:
    """Git in one directory, for one job. ``env`` adds variables, such as ``GIT_INDEX_FILE``.

    Unless ``env`` sets ``GIT_DIR``, the directory decides whose config is read: never take it from a model.
    A job that only lists or greps cannot run a filter, and saves a process with ``may_filter`` false.
    """

    def __init__(
        self,
        directory: Path,
        runner: ProcessRunner,
        token: CancelToken,
        env: Mapping[str, str] = {},
        *,
        timeout: float = 0,
        may_filter: bool = True,
    ) -> None:
        self._timeout = timeout or TIMEOUT_SECS
        self._may_filter = may_filter
        self._directory = directory
        self._token = token
        self._runner = runner
        top, environ = git_root(directory) or directory, runner.environ
        self._env = {
            **{name: value for name, value in environ.items() if name[:4] != "GIT_" or name in _INHERITED},
            **_ENVIRON,
            # A relative entry would find a program named git in the workspace.
            "PATH": os.pathsep.join(filter(os.path.isabs, os.get_exec_path(environ))),
            "GIT_WORK_TREE": str(top),  # Overrules core.worktree.
            "GIT_CEILING_DIRECTORIES": str(top.parent),  # A broken .git must not lead to an outer one.
            **env,
        }

    def run(
        self,
        *args: str,
        stdin: bytes = b"",
        env: Mapping[str, str] = {},
        sink: Sink | None = None,
        ok: tuple[int, ...] = (0,),
    ) -> bytes:
        """Return all of stdout, unless ``sink`` takes it. An exit code not in ``ok`` is a ``ToolError``."""
        return self._run(args, self.config, stdin, env, sink, ok)

    def folder(self, option: str) -> Path:
        """Its ``--git-dir`` or ``--git-common-dir``, which differ in a linked worktree."""
        named = self.run("rev-parse", "--path-format=absolute", option).removesuffix(b"\n")
        return Path(os.path.realpath(os.fsdecode(named)))

    @property
    def config(self) -> dict[str, str]:
        """The settings that keep the repository from running anything."""
        return {**_CONFIG, **self._filters_off} if self._may_filter else _CONFIG

    @functools.cached_property
    def _filters_off(self) -> dict[str, str]:
        """Git has no switch for filters, so each one is emptied by name."""
        query = ("config", "--null", "--name-only", "--get-regexp", r"^filter\.")
        keys = os.fsdecode(self._run(query, _CONFIG, b"", {}, None, (0, 1))).split("\0")[:-1]
        return {f"{key.rpartition('.')[0]}.{part}": off for key in keys for part, off in _NO_FILTER.items()}

    def _run(
        self,
        args: tuple[str, ...],
        config: Mapping[str, str],
        stdin: bytes,
        env: Mapping[str, str],
        sink: Sink | None,
        ok: tuple[int, ...],
    ) -> bytes:
        command, *rest = args
        done = self._runner.run(
            ["git", "--no-pager", "--no-optional-locks", command, *_FLAGS.get(command, ()), *rest],
            cwd=self._directory,
            env={**self._env, **env, **as_variables(config, self._runner.environ)},
            token=self._token,
            timeout=self._timeout,
            stdin=stdin,
            keep=None,
            sink=sink,
        )
        if done.code is None:
            raise ToolError(f"It timed out after {self._timeout} s. Ask for less, or use a simpler pattern.")
        if done.code not in ok:
            raise ToolError(_complaint(done.stderr) or f"git {command} failed with exit code {done.code}.")
        return done.stdout


def as_variables(config: Mapping[str, str], environ: Mapping[str, str] = {}) -> dict[str, str]:
    """Unlike ``-c``, the environment takes a key that holds "=", and reaches a Git that another runs.

    Of the settings in ``environ``, only those that say whose repositories may be opened are kept.
    """
    trusted = [(key, value) for key, value in _settings_in(environ) if key.lower() == "safe.directory"]
    variables = {"GIT_CONFIG_COUNT": str(len(trusted) + len(config))}
    for number, (key, value) in enumerate([*trusted, *config.items()]):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def _settings_in(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(KeyError, ValueError):
        for number in range(int(environ["GIT_CONFIG_COUNT"])):
            yield environ[f"GIT_CONFIG_KEY_{number}"], environ[f"GIT_CONFIG_VALUE_{number}"]
    if given := environ.get("GIT_CONFIG_PARAMETERS"):  # What ``git -c`` hands to a hook or an alias.
        import shlex

        with contextlib.suppress(ValueError):
            yield from (setting.partition("=")[::2] for setting in shlex.split(given))


def _complaint(stderr: bytes) -> str:
    """Warnings are left out, since they can quote any file that the config names. Advice comes last."""
    before, fatal, last_words = f"\n{stderr.decode(errors='replace')}".rpartition("\nfatal: ")
    lines = (before if fatal else last_words).split("\n")
    errors = [line[7:] for line in lines if line.startswith(("fatal: ", "error: "))]
    return "\n".join([*errors, last_words if fatal else ""]).strip()[-2000:]


def wholly_ignored(git: Git, folders: Sequence[str]) -> list[str]:
    """Those in which a new file would be ignored: by the folder's name, or by a ``*`` as in a ``.venv``."""
    found = ignored_among(git, [folder + _ANY_FILE for folder in folders])
    return [name.removesuffix(_ANY_FILE) for name in found]


def ignored_among(git: Git, paths: Sequence[str]) -> list[str]:
    """By the rules alone, whether or not they exist or are tracked."""
    names = b"".join(os.fsencode(f"{path}\0") for path in paths)
    found = git.run("check-ignore", "--no-index", "-z", "--stdin", stdin=names, ok=(0, 1)) if names else b""
    return os.fsdecode(found).split("\0")[:-1]
