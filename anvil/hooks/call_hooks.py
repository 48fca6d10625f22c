"""The hooks around a tool call, and those that run when a model wants to stop."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, CancelledError, DeniedError
from anvil.core.tool import Access, Arguments, Intent
from anvil.core.values import Card, Outcome
from anvil.engine.prompt_config import Review, Screened, StepNotes
from anvil.hooks.claude_format import arguments_from, names_of, tool_input, tool_response
from anvil.hooks.hook_runner import HookReply, HookRunner
from anvil.permissions.policy import Advice, AskUser, PermissionCheck, Policy
from anvil.permissions.rules import Rules
from anvil.permissions.trust import ActiveHook

MAX_SEND_BACKS = 8


class CommandCallHooks(msgspec.Struct):
    """Implements ``CallHooks`` for one prompt or lane, whose own ``fields`` join each hook's input."""

    runner: HookRunner
    fields: Mapping[str, str]
    condition: Callable[[ActiveHook], Rules]  # Compiles a hook's ``if`` as an ask rule.
    must_finish: bool  # A halt then fails the work.
    _halt: str | None = None
    _context: dict[str, list[str]] = {}  # By card, from before its call until the step's end.

    def before(self, card: Card, arguments: Arguments, token: CancelToken) -> Screened:
        replies = [] if self._halt else list(self._fire("PreToolUse", card, arguments, {}, token))
        if self._halt:
            raise DeniedError(self._halt)
        if blocks := [reply.block for reply in replies if reply.block is not None]:
            raise DeniedError("A hook blocked this call: " + "\n".join(blocks))
        self._context[card.id] = [reply.context for reply in replies if reply.context]
        advice = {reply.advice for reply in replies}
        if rewrites := [reply for reply in replies if reply.new_input is not None]:
            arguments = arguments_from(card, arguments, rewrites[-1].new_input or {})
            if rewrites[-1].advice is not Advice.ALLOW:  # Another hook's approval was of another call.
                advice.discard(Advice.ALLOW)
        return Screened(arguments, next((a for a in (Advice.ASK, Advice.ALLOW) if a in advice), Advice.NONE))

    def after(self, card: Card, arguments: Arguments, outcome: Outcome, token: CancelToken) -> Outcome:
        text, notes = outcome.text, self._context.pop(card.id, [])
        if not outcome.failed and not token.cancelled:
            more = {"tool_response": tool_response(card, outcome)}
            try:
                for reply in self._fire("PostToolUse", card, arguments, more, token):
                    text = text if reply.new_output is None else reply.new_output
                    notes += filter(None, (reply.block, reply.context))
            except CancelledError:  # The call itself is done, and the model must know that.
                notes.append("It was cancelled before it had finished.")
        return replace(outcome, text="\n\n".join([text, *(f"[From a hook] {note}" for note in notes)]))

    def end_step(self) -> StepNotes:
        """Hand over the context of calls that failed, which had no result to go with."""
        if self._halt and self.must_finish:
            raise AnvilError(self._halt)
        left = [f"[From a hook] {note}" for card in sorted(self._context) for note in self._context[card]]
        self._context.clear()
        return StepNotes(left, "end_turn" if self._halt else None)

    def _fire(
        self, event: str, card: Card, arguments: Arguments, more: Mapping[str, object], token: CancelToken
    ) -> Iterator[HookReply]:
        names, fields = names_of(card.tool), dict(self.fields)
        if card.tool == "run_shell_command" and (directory := arguments.get("directory")):
            fields["cwd"] = os.path.normpath(os.path.join(fields["cwd"], str(directory)))
        for hook in self.runner.matching(event, names):
            if hook.hook.condition and not self._holds(hook, card, arguments):
                continue
            call = {"tool_name": names[0], "tool_input": tool_input(card, arguments), "tool_use_id": card.id}
            reply = self.runner.run(hook, {**fields, **call, **more}, token)
            if reply.halt is not None:
                self._halt = f"A hook ended the work. {reply.halt}".strip()
                self.runner.tell_user(self._halt)
            yield reply

    def _holds(self, hook: ActiveHook, card: Card, arguments: Arguments) -> bool:
        def of(tool: str, key: str) -> str:
            return str(arguments.get(key, "")) if card.tool == tool else ""

        paths = (*card.locations, *map(os.path.realpath, card.locations))
        command, url = of("run_shell_command", "command"), of("web_fetch", "url")
        intent = Intent(command, paths, url, card.agent or "", skill=of("activate_skill", "name"))
        access = Access.EDIT if card.kind == "edit" else Access.READ
        check = PermissionCheck(card.id, card.tool, access, intent)
        return isinstance(Policy("bypassPermissions", rules=self.condition(hook)).judge(check), AskUser)


class StopHooks(msgspec.Struct):
    """Implements ``AnswerReviewer``: a hook that blocks sends the model back with its reason."""

    runner: HookRunner
    event: str
    subjects: Sequence[str] | None
    fields: Mapping[str, str]
    _sent_back: int = 0

    def review(self, answer: str, token: CancelToken) -> Review:
        fields = {**self.fields, "stop_hook_active": self._sent_back > 0, "last_assistant_message": answer}
        replies = list(self.runner.fire(self.event, self.subjects, fields, token))
        if halts := [reply.halt for reply in replies if reply.halt is not None]:
            if halts[0]:
                self.runner.tell_user(halts[0])
            return Review()
        if not (reasons := [text for reply in replies for text in (reply.block, reply.context) if text]):
            return Review()
        if self._sent_back == MAX_SEND_BACKS:
            objection = f"A {self.event} hook still objects after {MAX_SEND_BACKS} tries: {reasons[0]}"
            self.runner.tell_user(objection)
            return Review()
        self._sent_back += 1
        return Review("A hook says that you are not done:\n" + "\n".join(reasons))
