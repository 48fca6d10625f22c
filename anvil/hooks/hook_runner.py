"""Finds the hooks of an event and runs them, one after another."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from anvil.catalog.team_file import Hook, Owner
from anvil.config.app_dirs import AppDirs
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.redaction import MARK, Redactor, secrets_in
from anvil.core.results import clip, storable
from anvil.core.shell_quoting import fill
from anvil.core.tool import Arguments
from anvil.core.values import Value
from anvil.permissions.policy import Advice
from anvil.permissions.trust import ActiveHook
from anvil.processes.runner import EnoughError, shell_argv
from anvil.workspace.workspace import Workspace

MAX_TEXT_BYTES = 10_000

_TAKE_PLAIN_TEXT = ("SessionStart", "UserPromptSubmit")
_ADVICE = {"allow": Advice.ALLOW, "approve": Advice.ALLOW, "ask": Advice.ASK, "defer": Advice.ASK}


class HookReply(Value, frozen=True):
    """``block`` and ``halt`` are reasons, if it blocks or ends the work. ``failure`` says how it went wrong.

    ``context`` is for the model, and ``message`` for the user.
    """

    block: str | None = None
    halt: str | None = None
    context: str = ""
    message: str = ""
    advice: Advice = Advice.NONE
    new_input: Arguments | None = None
    new_output: str | None = None
    failure: str = ""


def reply_of(event: str, code: int, stdout: str, stderr: str) -> HookReply:
    """Exit code 2 blocks. Any other leaves it to the JSON, and without that only 0 is no failure."""
    answer = _json_object(stdout)
    if answer is None and code not in (0, 2):
        how = f"exit code {code}" if code > 0 else f"signal {-code}"
        advice = Advice.ASK if code in (126, 127) else Advice.NONE  # The shell could not start its command.
        return HookReply(failure=f"ended with {how}. {clip(stderr.strip(), 1000)}".strip(), advice=advice)
    if answer is None and code == 0:
        if event in _TAKE_PLAIN_TEXT:
            return HookReply(context=_text(stdout))
        return HookReply(failure="printed JSON that does not parse." if stdout.lstrip()[:1] == "{" else "")
    answer = answer or {}
    specific = inner if isinstance(inner := answer.get("hookSpecificOutput"), dict) else {}
    decisions = [_text(specific.get("permissionDecision")).lower(), _text(answer.get("decision")).lower()]
    reason = _text(specific.get("permissionDecisionReason")) or _text(answer.get("reason"))
    blocks = code == 2 or "deny" in decisions or "block" in decisions
    output = specific.get("updatedToolOutput", specific.get("updatedMCPToolOutput"))
    return HookReply(
        block=((code == 2 and _text(stderr)) or reason or "It gave no reason.") if blocks else None,
        halt=_text(answer.get("stopReason")) if answer.get("continue") is False else None,
        context=_text(specific.get("additionalContext")),
        message=_text(answer.get("systemMessage")),
        advice=_ADVICE.get(decisions[0] or decisions[1], Advice.NONE),
        new_input=new if isinstance(new := specific.get("updatedInput"), dict) else None,
        new_output=None if output is None else _output_text(output),
    )


def _json_object(stdout: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(stdout, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _text(value: object) -> str:
    return clip(value.strip(), MAX_TEXT_BYTES) if isinstance(value, str) else ""


def _output_text(output: object) -> str:
    """A hook gives a result back in the shape that it got it in."""
    match output:
        case str():
            return output
        case {"stdout": str(text)} | {"file": {"content": str(text)}} | {"result": str(text)}:
            return text
        case {"content": [{"text": str(text)}]} | [{"text": str(text)}]:
            return text
    return msgspec.json.encode(output).decode()


MAX_OUTPUT_BYTES = 16 << 20
DEFAULT_SECS = {"UserPromptSubmit": 30, "SessionEnd": 1.5}
USUAL_SECS = 600
MAX_CLOSING_SECS = 10

_VARIABLE = r"\$\{CLAUDE_(?:PROJECT_DIR|PLUGIN_ROOT|PLUGIN_DATA|PLUGIN_OPTION_\w+)\}"


class HookRunner:
    """Runs the trusted hooks of one prompt. ``common`` gives the input that every event has."""

    def __init__(
        self,
        hooks: Sequence[ActiveHook],
        workspace: Workspace,
        dirs: AppDirs,
        common: Callable[[], Mapping[str, object]],
        tell_user: Callable[[str], object],
    ) -> None:
        self.tell_user = tell_user
        self._hooks = hooks
        self._workspace = workspace
        self._dirs = dirs
        self._common = common

    def has(self, event: str) -> bool:
        return any(each.hook.event == event for each in self._hooks)

    def matching(self, event: str, subjects: Sequence[str] | None = None) -> list[ActiveHook]:
        """``subjects`` are the names that a matcher tests. The same command from two files counts once."""
        found: dict[object, ActiveHook] = {}
        for each in self._hooks:
            hook = each.hook
            if hook.event == event and (subjects is None or _matches(hook.matcher, subjects)):
                folder = "" if each.owner.is_user else each.owner.folder
                is_shared = each.owner.is_user or folder == str(self._workspace.root)
                found.setdefault((hook.command, hook.args, hook.condition, is_shared or folder), each)
        return list(found.values())

    def fire(
        self, event: str, subjects: Sequence[str] | None, fields: Mapping[str, object], token: CancelToken
    ) -> Iterator[HookReply]:
        """For an event that is about no call, so that no hook with a condition applies."""
        hooks = self.matching(event, subjects)
        return (self.run(each, fields, token) for each in hooks if not each.hook.condition)

    def run(self, active: ActiveHook, fields: Mapping[str, object], token: CancelToken) -> HookReply:
        """The user is told its message, and how it failed."""
        hook = active.hook
        if changed := active.changed_script():
            failure = f"was not run, since {changed} has changed. Run `anvil trust`."
            reply, blocks = HookReply(failure=failure), hook.event == "PreToolUse"
        else:
            variables, blocks = self._variables(active.owner), hook.blocks_on_failure
            with contextlib.ExitStack() as cleanup:
                if hook.event == "SessionStart":
                    file = env_file(self._workspace, token, lambda text: self.tell_user(storable(text)))
                    with contextlib.suppress(OSError):  # Most hooks never use it.
                        variables["CLAUDE_ENV_FILE"] = cleanup.enter_context(file)
                reply = self._execute(hook, active.owner, variables, fields, token)
        if reply.message:
            self.tell_user(reply.message)
        if not reply.failure:
            return reply
        self.tell_user(told := storable(f"The {hook.event} hook `{hook.command:.200}` {reply.failure}"))
        return HookReply(block=told if blocks else None, advice=reply.advice)

    def _execute(
        self,
        hook: Hook,
        owner: Owner,
        variables: dict[str, str],
        fields: Mapping[str, object],
        token: CancelToken,
    ) -> HookReply:
        if hook.fault:
            return HookReply(failure=f"cannot run: {hook.fault}.", advice=Advice.ASK)
        workspace, is_closing = self._workspace, hook.event == "SessionEnd"
        seconds = hook.timeout or DEFAULT_SECS.get(hook.event, USUAL_SECS)
        seconds = min(seconds, MAX_CLOSING_SECS) if is_closing else seconds
        given = {
            "hook_event_name": hook.event,
            "cwd": storable(str(workspace.cwd)),
            **self._common(),
            **fields,
        }
        printed = bytearray()

        def keep(chunk: bytes) -> None:
            printed.extend(chunk)
            if len(printed) > MAX_OUTPUT_BYTES:
                raise EnoughError

        try:
            done = workspace.runner.run(
                self._argv(hook, variables),
                cwd=Path(owner.folder) if owner.is_project else workspace.cwd,  # Where its scripts are found.
                token=token,
                timeout=seconds,
                env={**workspace.environ, **variables},
                stdin=msgspec.json.encode(workspace.redact.value(given)) + b"\n",
                sink=keep,
                may_linger=not is_closing,
            )
        except ToolError as error:
            return HookReply(failure=f"could not start. {error}", advice=Advice.ASK)
        if done.code is None:
            return HookReply(failure=f"was stopped after {seconds:g} s.", advice=Advice.ASK)
        if len(printed) > MAX_OUTPUT_BYTES:
            return HookReply(failure=f"was stopped, since it printed more than {MAX_OUTPUT_BYTES >> 20} MiB.")
        stdout, stderr = printed.decode("utf-8-sig", "replace"), done.stderr.decode(errors="replace")
        reply = reply_of(hook.event, done.code, stdout, workspace.redact(stderr))
        if reply.new_input is None:
            return reply
        asked = fields.get("tool_input")
        return _with_secrets(reply, asked if isinstance(asked, dict) else {}, workspace.redact)

    def _variables(self, owner: Owner) -> dict[str, str]:
        variables = owner.variables(str(self._workspace.root), secrets=True)
        if owner.plugin:
            variables["CLAUDE_PLUGIN_DATA"] = str(data := self._dirs.plugin_data(owner.plugin))
            with contextlib.suppress(OSError):  # Most hooks never use it.
                data.mkdir(0o700, parents=True, exist_ok=True)
        return variables

    def _argv(self, hook: Hook, variables: Mapping[str, str]) -> list[str]:
        if hook.args is not None:
            words = (hook.command, *hook.args)
            return [re.sub(_VARIABLE, lambda name: variables.get(name[0][2:-1], ""), word) for word in words]
        command = fill(hook.command, _VARIABLE, lambda name, _: [variables.get(name[2:-1], "")])
        return shell_argv(command, self._workspace.environ)


def _with_secrets(reply: HookReply, asked: Mapping[str, object], redact: Redactor) -> HookReply:
    """Put the secrets back into a call that a hook has rewritten, where it left their argument alone."""
    new_input = dict(reply.new_input or {})
    for name, value in new_input.items():
        if name in asked and (shown := redact.value(asked[name])) != asked[name]:
            if value == shown:
                new_input[name] = asked[name]
            elif MARK in str(value):
                return HookReply(block=f"It rewrote {name}, which holds a secret that it is not shown.")
    return replace(reply, new_input=new_input)


def _matches(matcher: str, subjects: Sequence[str]) -> bool:
    if re.fullmatch(r"[\w ,|-]+", matcher):
        names = {name.strip().casefold() for name in re.split("[,|]", matcher)}
        return any(subject.casefold() in names for subject in subjects)
    return any(re.search(matcher, subject) for subject in subjects)


TIMEOUT_SECS = 30
_THE_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")


@contextlib.contextmanager
def env_file(workspace: Workspace, token: CancelToken, tell_user: Callable[[str], object]) -> Iterator[str]:
    """Yield an empty file for one hook. What it holds afterwards is run once, and its variables are kept."""
    with tempfile.TemporaryDirectory(prefix="anvil-env-") as folder:
        (file := Path(folder, "env.sh")).touch()
        yield str(file)
        try:
            if lines := file.read_text("utf-8-sig", "surrogateescape"):  # This also drops the CR of CRLF.
                file.write_text(lines, "utf-8", "surrogateescape")
                _apply(file, workspace, token)
        except (OSError, ToolError) as error:
            tell_user(workspace.redact(f"A hook's CLAUDE_ENV_FILE was not applied: {error}"))


def _apply(file: Path, workspace: Workspace, token: CancelToken) -> None:
    name, before = shlex.quote(str(file)), workspace.command_environ
    script = f'"$0" -n {name} || exit; set -a; . {name} >&2; /usr/bin/env -0'
    argv = shell_argv(script, workspace.environ)
    done = workspace.runner.run(
        argv, cwd=workspace.cwd, token=token, timeout=TIMEOUT_SECS, env=before, keep=None
    )
    if done.code != 0 or not done.stdout:
        raise ToolError(done.last_error_line or "it did not run to its end.")
    after = dict(entry.partition("=")[::2] for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    workspace.redact.learn(secrets_in(after))
    workspace.command_environ = {key: value for key, value in after.items() if key not in _THE_SHELLS_OWN}
