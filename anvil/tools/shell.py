"""``run_shell_command``."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Annotated

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.results import storable
from anvil.core.tool import Access, Action, Arguments, Intent, Label, ProgressFeed
from anvil.core.values import Outcome
from anvil.file_names import escape
from anvil.permissions.policy import Scope
from anvil.tools.base import BuiltinTool, Param, schema_of, shown
from anvil.tools.command_output import CommandOutput
from anvil.tools.commands import Shell

DEFAULT_SECS = 60
MAX_SECS = 600

_SANDBOX_ARGUMENTS = {
    "read_only": "Throw its writes away, as for tests. It then runs in parallel, with no approval or server",
    "outside_sandbox": "Only if the sandbox blocks it, as for git commit or a download. The user is asked",
}
_IN_A_SANDBOX = {
    Scope.FULL: (
        "It is sandboxed: no network, and it writes only the workspace and /tmp.",
        _SANDBOX_ARGUMENTS,
    ),
    Scope.ISOLATED: (
        "It is sandboxed in your copy, with no network. Commits, and files that Git ignores, do not land.",
        ["read_only"],
    ),
    Scope.READ_ONLY: (
        "Run a bash command, such as tests, with no network. What it writes or starts is gone when it ends.",
        [],
    ),
}


class ShellCall(msgspec.Struct):
    command: str
    timeout: Annotated[
        float, msgspec.Meta(ge=0), Param(f"Milliseconds, default {DEFAULT_SECS * 1000}", shown_as=int)
    ] = 0
    directory: Annotated[str, Param("Relative path")] = ""
    description: Annotated[object, Param(shown_as=str)] = ""  # Models like to give one. Nothing shows it.
    read_only: Annotated[bool, Param(listed=False)] = False
    outside_sandbox: Annotated[bool, Param(listed=False)] = False

    @property
    def seconds(self) -> int:
        return math.ceil(min(self.timeout / 1000, MAX_SECS)) or DEFAULT_SECS


class RunShellCommand(BuiltinTool[ShellCall]):
    call_type = ShellCall
    usual_access = Access.COMMAND
    name = "run_shell_command"
    description = "Run a bash command in a new shell with no stdin. End it with & to leave a server running."

    @functools.cached_property
    def spec(self) -> ToolSpec:
        schema, scope = schema_of(ShellCall), self.context.scope
        if self.context.sandbox is None:
            return ToolSpec(self.name, self.description, schema)
        about, names = _IN_A_SANDBOX[scope]
        more = {name: {"type": "boolean", "description": _SANDBOX_ARGUMENTS[name]} for name in names}
        description = about if scope is Scope.READ_ONLY else f"{self.description} {about}"
        return ToolSpec(self.name, description, schema | {"properties": schema["properties"] | more})

    def access(self, arguments: Arguments) -> Access:
        return self._access(_is_set(arguments, "read_only"), _is_set(arguments, "outside_sandbox"))

    def label(self, arguments: Arguments) -> Label:
        # Never shortened: the user approves what the title shows.
        command, directory = shown(arguments, "command"), shown(arguments, "directory")
        title = command if directory in ("", ".") else f"{command} (in {escape(directory)})"
        if self.context.sandbox and _is_set(arguments, "outside_sandbox"):
            title = f"Outside the sandbox: {title}"
        return Label(storable(title) or "Run a command", "execute")

    def action(self, call: ShellCall, token: CancelToken) -> Action:
        if not call.command.strip():
            raise ToolError("command is empty.")
        folder = self._folder(call.directory)
        intent = Intent(call.command, self.workspace.spellings(call.directory, folder))
        progress = ProgressFeed()
        return Action(lambda: self._run(call, folder, progress, token), intent, progress)

    def _folder(self, directory: str) -> Path:
        folder = self.workspace.resolve(directory, write=True) if directory else self.workspace.cwd
        if not os.path.isdir(folder):
            from anvil.workspace.lookalikes import lookalike_file

            raise ToolError(
                f"{escape(directory or folder)} is not a directory. {lookalike_file(str(folder))}".rstrip()
            )
        return folder

    def _run(self, call: ShellCall, folder: Path, progress: ProgressFeed, token: CancelToken) -> Outcome:
        if self._folder(call.directory) != folder:
            raise ToolError(f"{escape(call.directory)} now leads elsewhere, so the command was not run.")
        access = self._access(call.read_only, call.outside_sandbox)
        sandbox = None if access is Access.COMMAND else self.context.sandbox
        shell = Shell(self.workspace, sandbox, read_only=access is Access.READ)
        with CommandOutput(self.workspace, progress) as printed:
            code, notes = shell.run(call.command, folder, call.seconds, printed, token, may_linger=True)
            output = printed.text()
        if sandbox:
            from anvil.sandbox.obstacles import obstacle

            notes += filter(None, [obstacle(output, may_leave=self.context.scope is Scope.FULL)])
        said = "".join(f"\n[{note}]" for note in notes)
        if code == 0:
            return Outcome((output or "[The command succeeded with no output.]") + said)
        raise ToolError(f"{_failure(code, call.seconds)}\n{output}".rstrip("\n") + said)

    def _access(self, read_only: bool, outside_sandbox: bool) -> Access:
        if self.context.sandbox is None or outside_sandbox:
            return Access.COMMAND
        return Access.READ if read_only or self.context.scope is Scope.READ_ONLY else Access.CONFINED


def _is_set(arguments: Arguments, name: str) -> bool:
    """As the call will be read. A value that is no boolean fails it then."""
    try:
        return msgspec.convert(arguments.get(name, False), bool, strict=False)
    except msgspec.ValidationError:
        return False


def _failure(code: int | None, seconds: int) -> str:
    if code is None:
        return (
            f"The command timed out after {seconds} s and was stopped. Raise timeout (at most "
            f"{MAX_SECS * 1000} ms), or run it in the background with its output in a file."
        )
    return f"The command failed with exit code {code}." if code > 0 else f"Signal {-code} ended the command."
