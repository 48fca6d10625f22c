"""Runs the Git commands that reach a job's repository.

Unlike all others, they have the user's credentials.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import anvil
from anvil.batch.job_file import is_url
from anvil.core.redaction import Redactor, secrets_in
from anvil.processes.runner import ProcessRunner

GIT_SECS = 3600
OLDEST_GIT = (2, 38)


def with_config(environ: Mapping[str, str], config: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which every Git also has these settings."""
    given = environ.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() else 0
    variables = {**environ, "GIT_CONFIG_COUNT": str(first + len(config))}
    for number, (key, value) in enumerate(config.items(), first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def without_secrets(text: str) -> str:
    return Redactor(secrets_in(os.environ))(text)


class Remote:
    """A repository at a path or a URL. Methods raise ``ToolError`` and ``CancelledError``."""

    def __init__(self, repo: str, token: anvil.CancelToken) -> None:
        self.repo, self._token = repo, token

    def run(self, *arguments: str, inside: Path | None = None, stdin: bytes = b"") -> str:
        """Run a command that names the repository, from the Git folder ``inside``."""
        command, *rest = arguments
        config = {"maintenance.auto": "false", "gc.auto": "0"}
        if self._git_folder:  # safe.directory names the top folder, and a transport asks about .git.
            service = "receive-pack" if command == "push" else "upload-pack"
            rest.insert(0, f"--{service}=git -c 'safe.directory=*' {service}")
            config["safe.directory"] = self._git_folder
        place = [f"--git-dir={inside}"] if inside else []
        return self._git(*place, command, *rest, config=config, stdin=stdin)

    def upload(self, large_files: Iterable[str], inside: Path) -> None:
        """Have Git LFS send these objects of the Git folder ``inside``."""
        pushing = ("lfs", "push", "--object-id", "origin", *large_files)
        self._git(f"--git-dir={inside}", *pushing, config={"remote.origin.url": self.repo})

    def ask(self, *arguments: str) -> str:
        """Run a query in the repository, or outside any if that is a URL. A failure gives no text."""
        with contextlib.suppress(anvil.ToolError):
            return self._git(*([] if is_url(self.repo) else ["-C", self.repo]), *arguments)
        return ""

    @functools.cached_property
    def _git_folder(self) -> str:
        """It is known only if the user's own Git agrees to open the repository."""
        return "" if is_url(self.repo) else self.ask("rev-parse", "--absolute-git-dir")

    def _git(self, *arguments: str, config: Mapping[str, str] = {}, stdin: bytes = b"") -> str:
        path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
        env = {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "PATH": path}
        runner = ProcessRunner(with_config(os.environ | env, config))
        done = runner.run(
            ["git", *arguments], cwd=Path("/"), token=self._token, timeout=GIT_SECS, stdin=stdin, keep=None
        )
        if done.code != 0:
            lines = done.stderr.decode(errors="replace").splitlines()
            said = " ".join(line.strip() for line in lines if not line.startswith("hint:"))
            raise anvil.ToolError(without_secrets(said)[-2000:] or "Git did not finish.")
        return os.fsdecode(done.stdout).removesuffix("\n")


def require_git() -> None:
    found = Remote("any:", anvil.CancelToken()).ask("version")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST_GIT:
        raise anvil.UsageError(
            f"Jobs with a repo need Git 2.38 or later. This machine has {found or 'no Git'}."
        )
