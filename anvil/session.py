"""The handle on one session."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import pykka

from anvil.actors import messages
from anvil.actors.threads import SupervisedActor
from anvil.arguments import checked_mode, checked_timeout
from anvil.core.errors import AnvilError, ClosedError, UndoError, UsageError
from anvil.core.events import (
    Command,
    Content,
    Event,
    PermissionRequested,
    PromptRedone,
    PromptUndone,
    Result,
    UndoRefused,
)
from anvil.core.prompt import Prompt
from anvil.core.results import storable
from anvil.core.tool import PermissionMode
from anvil.core.values import Usage
from anvil.engine.replay import replay
from anvil.prompts import slash_commands
from anvil.reply import Inbox, Reply
from anvil.sessions.resources import SessionResources

# A cancelled prompt ends within about a second. Only a disk that hangs makes it take longer.
STOP_SECONDS = 15
_CLOSED = "The session is closed."

E = TypeVar("E", bound=Event)


class Session:
    """A conversation in one directory. Get one from a ``Runtime``. Any thread may use it."""

    def __init__(
        self, resources: SessionResources, actor: SupervisedActor, on_close: Callable[[Session], object]
    ) -> None:
        self._resources = resources
        self._actor = actor
        self._on_close = on_close
        self._lock = threading.Lock()
        self._closing = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        return self._resources.journal.session

    @property
    def cwd(self) -> Path:
        return self._resources.workspace.cwd

    @property
    def title(self) -> str | None:
        """The start of its first prompt, unless ``Runtime.rename_session`` has given it another."""
        return self._resources.journal.title

    @property
    def usage(self) -> Usage:
        """What the session has used so far, with its lanes and the prompt that is running."""
        return self._resources.meter.usage

    @property
    def ref(self) -> pykka.ActorRef[Any]:
        """The session's actor. It takes ``Prompt``, ``Cancel`` and ``Answer``."""
        return self._actor.actor_ref

    def prompt(
        self,
        content: Content | Sequence[Content],
        *,
        response_schema: dict[str, Any] | None = None,
        schema_name: str = "response",
    ) -> Reply:
        """Start a prompt, and return at once.

        Raises ``BusyError`` while another is running, unless that one has been cancelled.
        """
        return self._submit(_checked_prompt(content, response_schema, schema_name))

    def resume(self) -> Reply:
        """Go on with the last prompt, if a kill, a cancel or a failure interrupted it, and return at once.

        It adds no message and repeats no call. If that prompt had finished, the reply holds its result.
        Raises ``UsageError`` if there has been no prompt, and ``BusyError`` as ``prompt`` does.
        """
        return self._submit(None)

    def undo(self, *, all: bool = False) -> PromptUndone:
        """Take back the last prompt: what it changed in the workspace, and its place in the model's context.

        A file that changed while a command ran may be someone else's work, so it is restored only with
        ``all``. Raises ``UndoError`` if nothing was undone, and ``BusyError`` as ``prompt`` does.
        """
        return self._rewind("/undo all" if all else "/undo", PromptUndone)

    def redo(self) -> PromptRedone:
        """Take back the last undo, if no prompt has come since. Raises as ``undo`` does."""
        return self._rewind("/redo", PromptRedone)

    def _rewind(self, command: str, wanted: type[E]) -> E:
        reply, events = self.prompt(command), []
        for event in reply:
            events.append(event)
            if isinstance(event, PermissionRequested):
                self._actor.tell(messages.Answer(event.request_id, "reject"))
        reply.result()
        for event in events:
            if isinstance(event, UndoRefused):
                raise UndoError(event.reason, event.files)
            if isinstance(event, wanted):
                return event
        raise UndoError(f"Nothing was changed, because {command} was cancelled.")

    def _submit(self, prompt: Prompt | None, *, reads_text: bool = True) -> Reply:
        actor, inbox = self._actor, Inbox()
        if actor.is_current:
            raise UsageError(
                "A sink must not wait for its own session. Send anvil.Prompt to session.ref instead."
            )
        submission = messages.Submit(prompt, inbox.listener(), reads_text)
        self._ask(submission)
        return Reply(inbox, lambda: actor.tell(messages.Retract(submission)))

    def _ask(self, message: object) -> None:
        """Raises the actor's refusal. A sink is on the actor's thread, where it must not wait for one."""
        self._check_open()
        try:
            refusal = self._actor.on_receive(message) if self._is_calling else self._actor.ask(message)
        except pykka.ActorDeadError:
            refusal = ClosedError(_CLOSED)
        if isinstance(refusal, AnvilError):
            raise refusal

    def run(
        self,
        content: Content | Sequence[Content],
        *,
        timeout: float | None = None,
        on_permission: Callable[[PermissionRequested], str] | None = None,
        response_schema: dict[str, Any] | None = None,
        schema_name: str = "response",
    ) -> Result:
        """Run a prompt to its end. At ``timeout`` seconds it is cancelled. A failure is a ``PromptError``.

        ``on_permission`` is called on this thread and returns an option. Without it, requests are rejected.
        """
        timeout = checked_timeout(timeout)
        if on_permission is not None and not callable(on_permission):
            raise UsageError("on_permission must be a function.")
        later = self._resources.runtime.actors.later
        reply = self._submit(_checked_prompt(content, response_schema, schema_name), reads_text=False)
        call_off = None
        try:
            call_off = None if timeout is None else later(timeout, reply.cancel)
            for event in reply:
                if isinstance(event, PermissionRequested):
                    option = on_permission(event) if on_permission else "unattended"
                    self._actor.tell(messages.Answer(event.request_id, option))
        except BaseException:  # Such as Ctrl-C. Nobody would be left to watch the prompt.
            reply.cancel()
            raise
        finally:
            if call_off:
                call_off()
        return reply.result()

    def steer(self, text: str) -> None:
        """Give the running prompt a message, which the model gets before its next request.

        If the model would have ended, it is asked again. Raises ``UsageError`` if no prompt can take it.
        """
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"A prompt is steered with text that is not empty, not with {text!r:.80}.")
        self._ask(messages.Steer(storable(text)))

    def answer(self, request_id: str, option: str, reason: str | None = None) -> None:
        """Answer a ``PermissionRequested`` with ``allow`` or ``allow_always``. Anything else denies.

        The model is told the ``reason`` for a denial. An answer to a request that is not open is ignored.
        Deny with ``unattended`` if there is nobody to ask. A proposed plan then becomes the prompt's answer.
        """
        self._check_open()
        self._actor.tell(messages.Answer(request_id, option, reason))

    def cancel(self, lane: str | None = None) -> None:
        """Cancel the running prompt or, given its id, one lane. With nothing to cancel, it does nothing."""
        self._actor.tell(messages.Cancel(lane))

    def pause(self) -> None:
        """Stop reading from the model until ``unpause``, for a sink that has fallen behind."""
        self._resources.unpaused.clear()

    def unpause(self) -> None:
        self._resources.unpaused.set()

    @property
    def permission_mode(self) -> PermissionMode:
        """Setting it affects the very next call."""
        return self._resources.permissions.mode

    @permission_mode.setter
    def permission_mode(self, mode: PermissionMode) -> None:
        with self._lock:
            self._check_open()
            self._resources.set_mode(checked_mode(mode))

    @property
    def model(self) -> str | None:
        """As ``provider::name``, or None until one is found. Setting it affects the next prompt."""
        return self._resources.models.name

    @model.setter
    def model(self, name: str) -> None:
        self._check_open()
        if name != self.model:
            self._resources.models.model = self._resources.runtime.qualify(name)
            self._resources.journal.choose(model=self.model)
            if self.reasoning_effort not in self.reasoning_efforts:
                self.reasoning_effort = None

    @property
    def model_choices(self) -> list[str]:
        """Models worth offering in a picker, found without asking any server."""
        return self._resources.models.choices

    @property
    def reasoning_effort(self) -> str | None:
        """One of ``reasoning_efforts``, or None for the model's default."""
        return self._resources.models.effort

    @reasoning_effort.setter
    def reasoning_effort(self, effort: str | None) -> None:
        self._check_open()
        if effort is not None and effort not in self.reasoning_efforts:
            known = ", ".join(self.reasoning_efforts) or "no reasoning effort"
            raise UsageError(f"{self.model} takes {known}, not {effort!r:.40}.")
        self._resources.models.effort = effort
        self._resources.journal.choose(reasoning_effort=effort)

    @property
    def reasoning_efforts(self) -> tuple[str, ...]:
        """The efforts that the model takes."""
        return self._resources.models.efforts

    def commands(self) -> tuple[Command, ...]:
        """The slash commands in force, skills among them."""
        self._check_open()
        return slash_commands.available(self._resources.runtime.scan(self.cwd))

    def history(self, *, lanes: bool = False) -> Iterator[Event]:
        """Replay the stored session, whole, as events. With ``lanes``, also what happened inside each."""
        self._check_open()
        stored = self._resources.journal.read()
        return replay(self.id, (each for each in stored if lanes or each.lane is None))

    def close(self) -> None:
        """Cancel what is running, wait for it, and end what the session started. May be called twice."""
        self._begin_close()
        if self._is_calling:
            threading.Thread(target=self.close, name="anvil-close", daemon=True).start()
            return
        self._actor.join(STOP_SECONDS)
        with self._closing:
            self._resources.close()
        self._on_close(self)

    def _begin_close(self) -> None:
        """Does not wait, so that many sessions can end side by side."""
        self._closed = True
        self._actor.tell(messages.Close())
        self._resources.workspace.runner.background.stop()

    @property
    def _is_calling(self) -> bool:
        """Whether the caller is this session's sink, whose thread cannot wait for its own end."""
        return self._actor.is_current

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(_CLOSED)


def _checked_prompt(content: Content | Sequence[Content], schema: dict[str, Any] | None, name: str) -> Prompt:
    if schema is not None:
        from anvil.prompts.structured_output import SchemaCheck

        schema = SchemaCheck(name, schema).schema.schema
    return Prompt(content, schema, name)
