"""The command hooks of one session, from ``SessionStart`` to ``SessionEnd``."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from anvil.catalog.definitions import FoundAgent
from anvil.catalog.team_file import Owner
from anvil.core.cancel_token import CancelSource, CancelToken
from anvil.core.results import storable
from anvil.core.values import Part, Text
from anvil.engine.prompt_config import AnswerReviewer, CallHooks
from anvil.hooks.call_hooks import CommandCallHooks, StopHooks
from anvil.hooks.claude_format import TranscriptFile
from anvil.hooks.hook_runner import HookRunner
from anvil.permissions.rules import Rules, WrittenRule
from anvil.permissions.trust import ActiveHook, origin_of
from anvil.permissions.written_rules import parse_rules
from anvil.sessions.resources import SessionResources
from anvil.workspace.workspace import Workspace

logger = logging.getLogger("anvil")


class SessionHooks:
    """Fires a session's hooks. It is made for the first prompt that has a trusted one."""

    def __init__(self, session: SessionResources, warn: Callable[[str], object]) -> None:
        self.source: str | None = "startup"  # What SessionStart is told next, if it is due.
        self._context: list[str] = []  # From SessionStart, until a prompt has carried it to the model.
        self._session = session
        self._warn = warn
        self._hooks: Sequence[ActiveHook] = ()
        self._runner: HookRunner
        self._compiled: Callable[[str, str, Owner], Rules]
        self._transcript = TranscriptFile(session.workspace.outputs, session.id, session.workspace.redact)
        if session.runtime.stores:
            self._transcript.add([each.record for each in session.journal.read() if each.lane is None])
        session.journal.watcher = self._transcript.add
        session.on_close.callback(self._transcript.remove)
        session.on_close.callback(self._end)

    def refresh(self, hooks: Sequence[ActiveHook], compile: Callable[[list[WrittenRule]], Rules]) -> None:
        """Take up the hooks that are in force. ``compile`` is for their conditions."""
        root, settings = str(self._session.workspace.root), self._session.settings
        # --trust is for whatever the files hold. But a confined command must not get out through a script.
        if settings.trust and not settings.sandbox:
            hooks = [replace(hook, scripts={}) for hook in hooks]
        self._hooks = hooks
        self._transcript.path()  # So that records do not pile up in memory if hooks seldom run.
        self._runner = self._make_runner(self._warn)

        @functools.cache
        def compiled(condition: str, path: str, owner: Owner) -> Rules:
            return compile(parse_rules("ask", condition, origin_of(path, owner, root)))

        self._compiled = compiled

    def _condition(self, active: ActiveHook) -> Rules:
        """Return a hook's condition as compiled for the latest tools. A server may add some in mid-prompt."""
        return self._compiled(active.hook.condition, active.path, active.owner)

    def take_context(self) -> list[str]:
        context, self._context = self._context, []
        return context

    def start(self, has_history: bool, token: CancelToken) -> None:
        if (source := self.source) is None:
            return
        source = "resume" if has_history and source == "startup" else source
        fields = {"source": source, "model": self._session.models.name}
        replies = list(self._runner.fire("SessionStart", [source], fields, token))
        self.source = None
        for reply in replies:
            self._context += filter(None, [reply.context])
            if reply.block:
                self._runner.tell_user(reply.block)

    def submit(self, parts: Sequence[Part], token: CancelToken) -> tuple[str | None, list[str]]:
        """Return why a prompt may not be sent, if so, and what the model is told with it."""
        prompt = "\n".join(part.text for part in parts if isinstance(part, Text))
        replies = list(self._runner.fire("UserPromptSubmit", None, {"prompt": prompt}, token))
        if reasons := [text for reply in replies for text in (reply.halt, reply.block) if text is not None]:
            return " ".join(["A hook blocked this prompt.", *reasons]).strip(), []
        return None, [reply.context for reply in replies if reply.context]

    def for_root(self, must_finish: bool) -> tuple[CallHooks | None, list[AnswerReviewer]]:
        fields = {"cwd": storable(str(self._session.workspace.cwd))}
        return self._for(self._runner, fields, "Stop", None, must_finish)

    def for_lane(
        self, found: FoundAgent, workspace: Workspace
    ) -> tuple[CallHooks | None, list[AnswerReviewer]]:
        names = [found.agent.name, *found.aliases]
        fields = {
            "cwd": storable(str(workspace.cwd)),
            "agent_id": os.urandom(8).hex(),
            "agent_type": names[0],
            "agent_transcript_path": os.devnull,
        }
        runner = self._make_runner(self._runner.tell_user, found.hooks.path) if found.hooks else self._runner
        return self._for(runner, fields, "SubagentStop", names, must_finish=True)

    def _for(
        self,
        runner: HookRunner,
        fields: dict[str, str],
        stop: str,
        subjects: Sequence[str] | None,
        must_finish: bool,
    ) -> tuple[CallHooks | None, list[AnswerReviewer]]:
        watches_calls = runner.has("PreToolUse") or runner.has("PostToolUse")
        return (
            CommandCallHooks(runner, fields, self._condition, must_finish) if watches_calls else None,
            [StopHooks(runner, stop, subjects, fields)] if runner.has(stop) else [],
        )

    def _end(self) -> None:
        if self.source == "startup":  # It never started.
            return
        runner = self._make_runner(lambda text: logger.warning("%s", text))
        for reply in runner.fire("SessionEnd", ["other"], {"reason": "other"}, CancelSource().token):
            if reply.block:
                runner.tell_user(reply.block)

    def _make_runner(self, tell_user: Callable[[str], object], agent_file: str = "") -> HookRunner:
        session = self._session

        def common() -> dict[str, object]:
            mode = session.permissions.mode
            return {
                "session_id": session.id,
                "transcript_path": self._transcript.path(),
                "permission_mode": "plan" if mode == "readOnly" else mode,
            }

        hooks = [each for each in self._hooks if not each.is_an_agents or each.path == agent_file]
        return HookRunner(hooks, session.workspace, session.runtime.dirs, common, tell_user)
