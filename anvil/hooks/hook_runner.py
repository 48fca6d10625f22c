"""Runs the hooks of an event, one after another, and reads what each one answers."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from anvil.catalog.team_file import Hook, as_mapping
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
MAX_OUTPUT_BYTES = 16 << 20
DEFAULT_SECS = {"UserPromptSubmit": 30, "SessionEnd": 1.5}
USUAL_SECS = 600
MAX_CLOSING_SECS = 10
ENV_FILE_SECS = 30

_VARIABLE = r"\$\{CLAUDE_(?:PROJECT_DIR|PLUGIN_ROOT|PLUGIN_DATA|PLUGIN_OPTION_\w+)\}"
_THE_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")
_ADVICE = {"allow": Advice.ALLOW, "approve": Advice.ALLOW, "ask": Advice.ASK, "defer": Advice.ASK}


class HookReply(Value, frozen=True):
    """What a hook's exit code and output mean."""

    block: str | None = None  # Why it blocks, if it does.
    halt: str | None = None  # Why it ends the work, if it does.
    context: str = ""  # For the model.
    message: str = ""  # For the user.
    advice: Advice = Advice.NONE
    new_input: Arguments | None = None
    new_output: str | None = None
    failure: str = ""  # How it went wrong.


def reply_of(event: str, code: int, stdout: str, stderr: str) -> HookReply:
    """Read a hook's answer. Exit code 2 blocks. Any other leaves it to the JSON, or else only 0 succeeds."""
    try:
        answer = msgspec.json.decode(stdout, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        if code == 0 and event in ("SessionStart", "UserPromptSubmit"):
            return HookReply(context=_text(stdout))
        if code == 0:
            is_broken = stdout.lstrip().startswith("{")
            return HookReply(failure="printed JSON that does not parse." if is_broken else "")
        if code != 2:
            how = f"exit code {code}" if code > 0 else f"signal {-code}"
            advice = Advice.ASK if code in (126, 127) else Advice.NONE  # The shell could not start it.
            return HookReply(failure=f"ended with {how}. {clip(stderr.strip(), 1000)}".strip(), advice=advice)
        answer = {}
    specific = as_mapping(answer.get("hookSpecificOutput"))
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


def _text(value: object) -> str:
    return clip(value.strip(), MAX_TEXT_BYTES) if isinstance(value, str) else ""


def _output_text(output: object) -> str:
    """Take the text out of a result, which a hook gives back in the shape that it got it in."""
    match output:
        case str():
            return output
        case {"stdout": str(text)} | {"file": {"content": str(text)}} | {"result": str(text)}:
            return text
        case {"content": [{"text": str(text)}]} | [{"text": str(text)}]:
            return text
    return msgspec.json.encode(output).decode()


@dataclass(eq=False, repr=False)  # Its hooks hold the secret options of plugins.
class HookRunner:
    """Runs the trusted hooks of one prompt."""

    hooks: Sequence[ActiveHook]
    workspace: Workspace
    dirs: AppDirs
    common: Callable[[], Mapping[str, object]]  # Gives the input that every event has.
    tell_user: Callable[[str], object]

    def has(self, event: str) -> bool:
        return any(each.hook.event == event for each in self.hooks)

    def matching(self, event: str, subjects: Sequence[str] | None = None) -> list[ActiveHook]:
        """List an event's hooks that match one of the ``subjects``. A command in two files counts once."""
        found: dict[object, ActiveHook] = {}
        for each in self.hooks:
            hook = each.hook
            if hook.event == event and (subjects is None or _matches(hook.matcher, subjects)):
                folder = str(self.workspace.root) if each.owner.is_user else each.owner.folder
                found.setdefault((hook.command, hook.args, hook.condition, folder), each)
        return list(found.values())

    def fire(
        self, event: str, subjects: Sequence[str] | None, fields: Mapping[str, object], token: CancelToken
    ) -> Iterator[HookReply]:
        """Run the hooks of an event that is about no call, so that none with a condition applies."""
        hooks = self.matching(event, subjects)
        return (self.run(each, fields, token) for each in hooks if not each.hook.condition)

    def run(self, active: ActiveHook, fields: Mapping[str, object], token: CancelToken) -> HookReply:
        """Run one hook, and tell the user its message and how it failed."""
        hook = active.hook
        if changed := active.changed_script():
            failure = f"was not run, since {changed} has changed. Run `anvil trust`."
            reply, blocks = HookReply(failure=failure), hook.event == "PreToolUse"
        else:
            with self._variables(active, token) as variables:
                reply, blocks = self._execute(active, variables, fields, token), hook.blocks_on_failure
        if reply.message:
            self.tell_user(reply.message)
        if not reply.failure:
            return reply
        self.tell_user(told := storable(f"The {hook.event} hook `{hook.command:.200}` {reply.failure}"))
        return HookReply(block=told if blocks else None, advice=reply.advice)

    def _execute(
        self, active: ActiveHook, variables: dict[str, str], fields: Mapping[str, object], token: CancelToken
    ) -> HookReply:
        hook, owner, workspace = active.hook, active.owner, self.workspace
        if hook.fault:
            return HookReply(failure=f"cannot run: {hook.fault}.", advice=Advice.ASK)
        is_closing = hook.event == "SessionEnd"
        seconds = hook.timeout or DEFAULT_SECS.get(hook.event, USUAL_SECS)
        seconds = min(seconds, MAX_CLOSING_SECS) if is_closing else seconds
        cwd = storable(str(workspace.cwd))
        given = {"hook_event_name": hook.event, "cwd": cwd, **self.common(), **fields}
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
        return _with_secrets(reply, as_mapping(fields.get("tool_input")), workspace.redact)

    @contextlib.contextmanager
    def _variables(self, active: ActiveHook, token: CancelToken) -> Iterator[dict[str, str]]:
        """Yield a hook's variables. Few hooks use the paths among them, so one that fails is no error."""
        variables = active.owner.variables(str(self.workspace.root), secrets=True)
        if active.owner.plugin:
            variables["CLAUDE_PLUGIN_DATA"] = str(data := self.dirs.plugin_data(active.owner.plugin))
            with contextlib.suppress(OSError):
                data.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as cleanup:
            if active.hook.event == "SessionStart":
                with contextlib.suppress(OSError):
                    variables["CLAUDE_ENV_FILE"] = cleanup.enter_context(self._env_file(token))
            yield variables

    @contextlib.contextmanager
    def _env_file(self, token: CancelToken) -> Iterator[str]:
        """Yield an empty file for one hook. It is then run once, and later commands get its variables."""
        with tempfile.TemporaryDirectory(prefix="anvil-env-") as folder:
            (file := Path(folder, "env.sh")).touch()
            yield str(file)
            try:
                _keep_variables(file, self.workspace, token)
            except (OSError, ToolError) as error:
                failure = self.workspace.redact(f"A hook's CLAUDE_ENV_FILE was not applied: {error}")
                self.tell_user(storable(failure))

    def _argv(self, hook: Hook, variables: Mapping[str, str]) -> list[str]:
        if hook.args is not None:
            words = (hook.command, *hook.args)
            return [re.sub(_VARIABLE, lambda name: variables.get(name[0][2:-1], ""), word) for word in words]
        command = fill(hook.command, _VARIABLE, lambda name, _: [variables.get(name[2:-1], "")])
        return shell_argv(command, self.workspace.environ)


def _with_secrets(reply: HookReply, asked: Mapping[str, object], redact: Redactor) -> HookReply:
    """Put the secrets back into a call that a hook has rewritten, where it left their argument alone."""
    if reply.new_input is None:
        return reply
    new_input = dict(reply.new_input)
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


def _keep_variables(file: Path, workspace: Workspace, token: CancelToken) -> None:
    if not (lines := file.read_text("utf-8-sig", "surrogateescape")):  # This also drops the CR of CRLF.
        return
    file.write_text(lines, "utf-8", "surrogateescape")
    name, before = shlex.quote(str(file)), workspace.command_environ
    script = f'"$0" -n {name} || exit; set -a; . {name} >&2; /usr/bin/env -0'
    argv = shell_argv(script, workspace.environ)
    done = workspace.runner.run(
        argv, cwd=workspace.cwd, token=token, timeout=ENV_FILE_SECS, env=before, keep=None
    )
    if done.code != 0 or not done.stdout:
        raise ToolError(done.last_error_line or "it did not run to its end.")
    after = dict(entry.partition("=")[::2] for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    workspace.redact.learn(secrets_in(after))
    workspace.command_environ = {key: value for key, value in after.items() if key not in _THE_SHELLS_OWN}
