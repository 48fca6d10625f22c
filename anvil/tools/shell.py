"""``run_shell_command`` and ``background_command``."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Annotated, Literal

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
from anvil.tools.commands import RunningCommand, Shell

DEFAULT_SECS = 60
MAX_SECS = 600

_SANDBOX_ARGUMENTS = {
    "read_only": "Throw its writes away, as for tests. It then runs in parallel, with no approval or server",
    "outside_sandbox": "Only if the sandbox blocks it, as for git commit or a download. The user is asked",
}
_IN_A_SANDBOX = {
    Scope.FULL: (
        "It is sandboxed: {network}, and it writes only the workspace and /tmp.",
        _SANDBOX_ARGUMENTS,
    ),
    Scope.ISOLATED: (
        "It is sandboxed in your copy, with {network}. Commits, and files that Git ignores, do not land.",
        ["read_only"],
    ),
    Scope.READ_ONLY: (
        "Run a bash command, such as tests, with {network}. What it writes or starts is gone when it ends.",
        [],
    ),
}


Timeout = Annotated[
    float, msgspec.Meta(ge=0), Param(f"Milliseconds, default {DEFAULT_SECS * 1000}", shown_as=int)
]


class ShellCall(msgspec.Struct):
    command: str
    timeout: Timeout = 0
    background: Annotated[bool, Param("Return an id at once, as for a server or a long test")] = False
    directory: Annotated[str, Param("Relative path")] = ""
    description: Annotated[object, Param(shown_as=str)] = ""  # Models like to give one. Nothing shows it.
    read_only: Annotated[bool, Param(listed=False)] = False
    outside_sandbox: Annotated[bool, Param(listed=False)] = False

    @property
    def seconds(self) -> int:
        return _seconds(self.timeout)


class RunShellCommand(BuiltinTool[ShellCall]):
    call_type = ShellCall
    usual_access = Access.COMMAND
    name = "run_shell_command"
    description = "Run a bash command in a new shell with no stdin."

    @functools.cached_property
    def spec(self) -> ToolSpec:
        schema, scope = schema_of(ShellCall), self.context.scope
        if self.context.sandbox is None:
            return ToolSpec(self.name, self.description, schema)
        about, names = _IN_A_SANDBOX[scope]
        hosts = self.context.settings.sandbox_host
        about = about.format(network=f"no network but {', '.join(hosts)}" if hosts else "no network")
        if scope is Scope.FULL and (ports := self.context.settings.sandbox_port):
            about += f" The user can open a server only on port {', '.join(map(str, ports))}."
        own = {n: each for n, each in schema["properties"].items() if names or n != "background"}
        more = {name: {"type": "boolean", "description": _SANDBOX_ARGUMENTS[name]} for name in names}
        description = about if scope is Scope.READ_ONLY else f"{self.description} {about}"
        return ToolSpec(self.name, description, schema | {"properties": own | more})

    def access(self, arguments: Arguments) -> Access:
        return self._access(_is_set(arguments, "read_only"), _is_set(arguments, "outside_sandbox"))

    def label(self, arguments: Arguments) -> Label:
        # Never shortened: the user approves what the title shows.
        command, directory = shown(arguments, "command"), shown(arguments, "directory")
        title = command if directory in ("", ".") else f"{command} (in {escape(directory)})"
        if self.context.sandbox and _is_set(arguments, "outside_sandbox"):
            title = f"Outside the sandbox: {title}"
        if _is_set(arguments, "background"):
            title = f"In the background: {title}"
        return Label(storable(title) or "Run a command", "execute")

    def action(self, call: ShellCall, token: CancelToken) -> Action:
        if not call.command.strip():
            raise ToolError("command is empty.")
        if call.background and self._access(call.read_only, call.outside_sandbox) is Access.READ:
            raise ToolError("A read-only command cannot run in the background. Raise its timeout instead.")
        folder = self._folder(call.directory)
        intent = Intent(call.command, self.workspace.spellings(call.directory, folder))
        progress = ProgressFeed()
        return Action(lambda: self._run(call, folder, progress, token), intent, progress)

    def _folder(self, directory: str) -> Path:
        folder = self.workspace.resolve(directory, write=True) if directory else self.workspace.cwd
        if not os.path.isdir(folder):
            from anvil.workspace.lookalikes import lookalike_file

            lookalike = lookalike_file(str(folder))
            raise ToolError(f"{escape(directory or folder)} is not a directory. {lookalike}".rstrip())
        return folder

    def _run(self, call: ShellCall, folder: Path, progress: ProgressFeed, token: CancelToken) -> Outcome:
        if self._folder(call.directory) != folder:
            raise ToolError(f"{escape(call.directory)} now leads elsewhere, so the command was not run.")
        access = self._access(call.read_only, call.outside_sandbox)
        sandbox = None if access is Access.COMMAND else self.context.sandbox
        left = None if sandbox else self.context.sandbox
        shell = Shell(self.workspace, sandbox, read_only=access is Access.READ)
        command, may_linger = RunningCommand(shell, call.command, progress), not shell.read_only
        with left.leaving(token) if left else contextlib.nullcontext():
            code = command.run(folder, call.seconds, token, may_linger=may_linger, background=call.background)
        has_ended, output, notes = command.has_ended.is_set(), command.read(), command.take_notes()
        if sandbox and not any("--sandbox-host" in note for note in notes):
            from anvil.sandbox.sandbox import obstacle

            notes += filter(None, [obstacle(output, may_leave=self.context.scope is Scope.FULL)])
        has_failed_job = code is not None and command.code not in (0, code)
        if call.background or not has_ended or has_failed_job:
            number, command.is_reported = self.context.commands.add(command), has_ended
            state = command.outcome if has_ended else "is running. Follow it with background_command"
            notes.insert(0, f"Background command {number} {state}.")
            # A command that goes on after its & may well have ended the job itself.
            counts = has_ended and (call.background or call.command.rstrip().endswith("&"))
            code = code or (counts and command.code) or 0
        elif code == 0:
            output = output or "[The command succeeded with no output.]"
        if code == 0:
            return Outcome(_with_notes(output, notes))
        failure = _failure(code, call.seconds, may_linger=may_linger)
        raise ToolError(_with_notes(f"{failure}\n{output}".rstrip("\n"), notes))

    def _access(self, read_only: bool, outside_sandbox: bool) -> Access:
        if self.context.sandbox is None or outside_sandbox:
            return Access.COMMAND
        return Access.READ if read_only or self.context.scope is Scope.READ_ONLY else Access.CONFINED


class FollowCall(msgspec.Struct):
    id: int
    action: Literal["read", "wait", "stop"]
    timeout: Timeout = 0


class BackgroundCommand(BuiltinTool[FollowCall]):
    call_type = FollowCall
    usual_access = Access.INTERNAL
    name = "background_command"
    description = "Read a background command's new output, wait for its end, or stop it."

    def label(self, arguments: Arguments) -> Label:
        verb = {"wait": "Wait for", "stop": "Stop"}.get(shown(arguments, "action"), "Read")
        return Label(storable(f"{verb} background command {shown(arguments, 'id'):.20}"), "execute")

    def action(self, call: FollowCall, token: CancelToken) -> Action:
        progress = ProgressFeed()
        return Action(lambda: self._follow(call, progress, token), progress=progress)

    def _follow(self, call: FollowCall, progress: ProgressFeed, token: CancelToken) -> Outcome:
        command = self.context.commands.get(call.id)
        command.is_stopped |= call.action == "stop" and not command.has_ended.is_set()
        seconds = {"read": 0, "wait": _seconds(call.timeout), "stop": DEFAULT_SECS}[call.action]
        command.wait(seconds, progress, token)
        command.is_reported = has_ended = command.has_ended.is_set()
        waited = f" after {seconds} s" if seconds else ""
        state = command.outcome if has_ended else f"is still running{waited}"
        text = _with_notes(command.read(), [f"Background command {call.id} {state}.", *command.take_notes()])
        if call.action == "wait" and command.code and not command.is_stopped:
            raise ToolError(text)
        return Outcome(text)


def _seconds(milliseconds: float) -> int:
    return math.ceil(min(milliseconds / 1000, MAX_SECS)) or DEFAULT_SECS


def _with_notes(text: str, notes: list[str]) -> str:
    return "\n".join(filter(None, (text, *(f"[{note}]" for note in notes))))


def _is_set(arguments: Arguments, name: str) -> bool:
    """Read an unchecked flag as ``prepare`` will. A value that is no boolean fails the call there."""
    try:
        return msgspec.convert(arguments.get(name, False), bool, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return False


def _failure(code: int | None, seconds: int, *, may_linger: bool) -> str:
    if code is None:
        advice = ", or set background and wait for it with background_command" if may_linger else ""
        return (
            f"The command timed out after {seconds} s and was stopped. Raise timeout (at most "
            f"{MAX_SECS * 1000} ms){advice}."
        )
    return f"The command failed with exit code {code}." if code > 0 else f"Signal {-code} ended the command."
