"""``--push`` and ``--after-push``. Each step is noted in the ledger first, so a kill repeats none."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anvil
from anvil.batch.branch import Branch, Branches
from anvil.batch.git import GIT_SECS, Remote, copy_repository
from anvil.batch.ledger import BranchNotes, Ledger
from anvil.batch.options import PoolOptions, command_keys, environ_without
from anvil.cli.terminal import complain
from anvil.core.redaction import Redactor
from anvil.processes.runner import UNATTENDED, ProcessRunner, shell_argv
from anvil.workspace.git import Git
from anvil.workspace.removal import remove, remove_if_empty

_AGAIN = "--retry-after-push runs it again."


class Delivery:
    """Delivers the branches of one batch, as its flags ask."""

    def __init__(
        self, ledger: Ledger, flags: Mapping[str, Any], options: PoolOptions, token: anvil.CancelToken
    ) -> None:
        self._out, self._ledger, self._options, self._token = ledger.out, ledger, options, token
        self._flags, self._command = flags, flags.get("after_push", "")
        self._runner = ProcessRunner(environ_without(options.database_url or ""))

    def deliver(self, branches: Branches) -> bool:
        """Push the branches, or without ``--push`` say where they are. Returns whether all went well."""
        moved = [(repo, notes) for (repo, _), notes in branches.items() if notes.tip != notes.base]
        if "push" not in self._flags:
            for _, notes in moved:
                if notes.tip != notes.pushed:
                    place = self._out.branches / notes.folder
                    complain(f"The branch {notes.name} of {notes.repo} is in {place} until --push sends it.")
            return True
        if not moved:
            complain("Nothing was pushed, since no job has made a commit.")
        try:
            return all([self._deliver(repo, notes) for repo, notes in moved])  # noqa: C419
        except anvil.CancelledError:
            complain("Stopped before every branch was delivered. The same command goes on from here.")
            return False
        finally:
            remove_if_empty(self._out.checkouts)

    def _deliver(self, repo: str, notes: BranchNotes) -> bool:
        branch, name = Branch(self._out.branches, notes, self._token), f"{notes.name} to {notes.repo}"
        try:
            if notes.tip not in (notes.base, notes.pushed):
                self._push(Remote(repo, self._token), branch)
                complain(f"Pushed {name}.")
        except anvil.ToolError as error:
            kept = f" Its commits are kept in {branch.folder}" if branch.folder.is_dir() else ""
            complain(f"Cannot push {name}: {error}{kept}")
            return False
        if not (self._command and notes.after_push):
            return True
        if notes.after_push != "due" and "retry_after_push" not in self._flags:
            fate = "failed" if notes.after_push == "failed" else "may have been cut short"
            complain(f"--after-push {fate} after the push of {name}, and is not run again unasked. {_AGAIN}")
            return False
        try:
            self._run_command(repo, branch)
        except anvil.ToolError as error:
            complain(f"--after-push failed after the push of {name}: {error} {_AGAIN}")
        return notes.after_push is None

    def _push(self, remote: Remote, branch: Branch) -> None:
        notes, ref = branch.notes, f"refs/heads/{branch.notes.name}"
        listed = (line.split("\t") for line in remote.run("ls-remote", "--", remote.repo, ref).splitlines())
        there = next((commit for commit, name in listed if name == ref), None)
        # Pushing onto a commit before the last push would bring back what someone has dropped.
        unpushed = branch.git.run("rev-list", notes.tip, f"^{notes.pushed or notes.base}").decode().split()
        if there and there not in (notes.pushed, *unpushed):
            changed = "Someone else has changed that branch since the last push."
            raise anvil.ToolError(
                changed if notes.pushed else "It has a branch of that name, which this batch did not make."
            )
        if there != notes.tip:
            self._upload_large_files(remote, branch)
            notes.pushing = [*notes.pushing, notes.tip][-100:]
            self._save(notes)
            # The tip descends from ``there``, so the lease forces nothing. It only guards against a race.
            lease = f"--force-with-lease={ref}:{there or ''}"
            options = ["--quiet", "--no-follow-tags", "--recurse-submodules=no", lease]
            remote.run("push", *options, "--", remote.repo, f"{notes.tip}:{ref}", inside=branch.folder)
        if self._command and notes.tip in notes.pushing:
            notes.after_push = "due"
        notes.pushed, notes.pushing = notes.tip, []
        self._save(notes)

    @staticmethod
    def _upload_large_files(remote: Remote, branch: Branch) -> None:
        notes, kept = branch.notes, branch.large_files.names()
        if not kept:
            return
        pointers = ("--patch", "--text", "--format=", "-G^oid sha256:", notes.tip, f"^{notes.base}")
        added = re.findall(r"(?m)^\+oid sha256:(\w+)", branch.git.run("log", *pointers).decode("latin-1"))
        if wanted := kept.intersection(added):
            if branch.git.run("diff-tree", notes.base, notes.tip, "--", ".lfsconfig"):
                raise anvil.ToolError("A job has changed .lfsconfig, which says where large files go.")
            branch.show_tip()
            remote.upload(wanted, branch.folder)

    @functools.cached_property
    def _redact(self) -> Redactor:
        """A redactor that also knows the key of each ``api_key_command``, which only workers have run."""
        self._options.redact.learn(command_keys(self._options.settings, self._runner, self._token))
        return self._options.redact

    def _run_command(self, repo: str, branch: Branch) -> None:
        notes, folder = branch.notes, self._out.checkouts / "after-push"
        tree, body = folder / "repo", folder / "body.md"
        log = branch.git.run("log", "-z", "--reverse", "--format=%s%n%b", notes.tip, f"^{notes.base}")
        commits = [each.partition("\n")[::2] for each in log.decode(errors="replace").split("\0")[:-1]]
        variables = {
            "ANVIL_REPO": repo,
            "ANVIL_BRANCH": notes.name,
            "ANVIL_BASE": notes.base_branch or notes.base,
            "ANVIL_TITLE": commits[0][0] if len(commits) == 1 else notes.name,
            "ANVIL_BODY_FILE": str(body),
        }
        redact = self._redact
        remove(folder)
        try:
            self._check_out(branch, repo, tree)
            sections = (f"## {subject}\n\n{text}".strip() + "\n" for subject, text in commits)
            body.write_text(commits[0][1] if len(commits) == 1 else "\n".join(sections), encoding="utf-8")
            notes.after_push = "started"
            self._save(notes)
            done = self._runner.run(
                shell_argv(self._command, self._runner.environ),
                cwd=tree,
                env={**self._runner.environ, **UNATTENDED, **variables},
                token=self._token,
                timeout=math.inf,
                merge_stderr=True,
            )
            notes.after_push = "failed" if done.code else None
            self._save(notes)
        finally:
            remove(folder)
        for line in filter(str.strip, redact(done.stdout.decode(errors="replace")).splitlines()):
            complain(f"{notes.name}: {line}")
        if done.code:
            raise anvil.ToolError(f"Its exit code was {done.code}.")

    def _check_out(self, branch: Branch, repo: str, tree: Path) -> None:
        """Make what ``gh`` and ``glab`` expect: a clone that has just pushed the branch."""
        branch.show_tip()
        copy_repository(branch.folder, tree / ".git")
        notes = branch.notes
        git = Git(tree, self._runner, self._token, {"GIT_DIR": str(tree / ".git")}, timeout=GIT_SECS)
        git.run("config", "core.bare", "false")
        git.run("remote", "add", "--", "origin", repo)
        git.run("update-ref", f"refs/remotes/origin/{notes.name}", notes.tip)
        if notes.base_branch and notes.base_branch != notes.name:
            git.run("update-ref", f"refs/remotes/origin/{notes.base_branch}", notes.base, ok=(0, 1, 128))
        git.run("branch", "--quiet", f"--set-upstream-to=refs/remotes/origin/{notes.name}")
        git.run("reset", "--quiet", "--hard")

    def _save(self, notes: BranchNotes) -> None:
        self._ledger.save_branch(notes)
        self._ledger.commit()
