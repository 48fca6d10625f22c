"""The handle on one session."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pykka

from actors import messages
from actors.events import Command, Content, Event, PermissionRequested, Result
from actors.replay import replay
from anvil.arguments import checked_mode, checked_timeout
from anvil.briefing import commands
from anvil.errors import AnvilError, ClosedError, UsageError
from anvil.reply import Inbox, Reply
from anvil.settings import PermissionMode
from anvil.wiring.assembly import Assembly

_CLOSED = "The session is closed."


class Session:
    """A conversation in one directory. Get one from a ``Runtime``. Any thread may use it."""

    def __init__(self, parts: Assembly, on_close: Callable[[Session], object]) -> None:
        self._parts = parts
        self._on_close = on_close
        self._mode = parts.mode
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        return self._parts.archive.session

    @property
    def cwd(self) -> Path:
        return self._parts.workspace.cwd

    @property
    def ref(self) -> pykka.ActorRef[Any]:
        """The session's actor. It takes ``Prompt``, ``Cancel`` and ``Answer``."""
        return self._parts.actor.actor_ref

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
        if response_schema is not None:
            from anvil.briefing.structured import SchemaCheck

            response_schema = SchemaCheck(schema_name, response_schema).schema.schema
        actor, inbox = self._parts.actor, Inbox()
        if actor.is_current:
            raise UsageError(
                "A sink must not wait for its own session. Send anvil.Prompt to session.ref instead."
            )
        submission = messages.Submit(messages.Prompt(content, response_schema, schema_name), inbox.listener())
        self._check_open()
        try:
            refusal = actor.ask(submission)
        except pykka.ActorDeadError:
            refusal = ClosedError(_CLOSED)
        if isinstance(refusal, AnvilError):
            raise refusal
        return Reply(inbox, lambda: actor.tell(messages.Retract(submission)))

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
        later = self._parts.shared.stage.later
        reply = self.prompt(content, response_schema=response_schema, schema_name=schema_name)
        call_off = None
        try:
            call_off = None if timeout is None else later(timeout, reply.cancel)
            for event in reply:
                if isinstance(event, PermissionRequested):
                    option = on_permission(event) if on_permission else "reject"
                    self._parts.actor.tell(messages.Answer(event.request_id, option))
        except BaseException:  # Such as Ctrl-C. Nobody would be left to watch the prompt.
            reply.cancel()
            raise
        finally:
            if call_off:
                call_off()
        return reply.result()

    def answer(self, request_id: str, option: str) -> None:
        """Answer a ``PermissionRequested`` with ``allow`` or ``allow_always``. Anything else denies.

        An answer to a request that is no longer open is ignored.
        """
        self._check_open()
        self._parts.actor.tell(messages.Answer(request_id, option))

    def cancel(self, lane: str | None = None) -> None:
        """Cancel the running prompt or, given its id, one lane. With nothing to cancel, it does nothing."""
        self._parts.actor.tell(messages.Cancel(lane))

    def pause(self) -> None:
        """Stop reading from the model until ``unpause``, for a sink that has fallen behind."""
        self._parts.credit.clear()

    def unpause(self) -> None:
        self._parts.credit.set()

    @property
    def permission_mode(self) -> PermissionMode:
        """Setting it affects the very next call."""
        return self._mode

    @permission_mode.setter
    def permission_mode(self, mode: PermissionMode) -> None:
        with self._lock:
            self._check_open()
            self._mode = checked_mode(mode)
            self._parts.actor.tell(messages.SetMode(mode))
            self._parts.archive.choose_mode(mode)

    @property
    def model(self) -> str | None:
        """As ``provider::name``, or None until one is found. Setting it affects the next prompt."""
        return self._parts.selection.name

    @model.setter
    def model(self, name: str) -> None:
        self._check_open()
        if name != self.model:
            self._parts.selection.model = self._parts.shared.qualify(name)
            self._parts.archive.choose(model=self.model)
            if self.reasoning_effort not in self.reasoning_efforts:
                self.reasoning_effort = None

    @property
    def model_choices(self) -> list[str]:
        """Models worth offering in a picker, found without asking any server."""
        return self._parts.selection.choices

    @property
    def reasoning_effort(self) -> str | None:
        """One of ``reasoning_efforts``, or None for the model's default."""
        return self._parts.selection.effort

    @reasoning_effort.setter
    def reasoning_effort(self, effort: str | None) -> None:
        self._check_open()
        if effort is not None and effort not in self.reasoning_efforts:
            known = ", ".join(self.reasoning_efforts) or "no reasoning effort"
            raise UsageError(f"{self.model} takes {known}, not {effort!r:.40}.")
        self._parts.selection.effort = effort
        self._parts.archive.choose(reasoning_effort=effort)

    @property
    def reasoning_efforts(self) -> tuple[str, ...]:
        """The efforts that the model takes."""
        return self._parts.selection.efforts

    def commands(self) -> tuple[Command, ...]:
        """The slash commands in force, skills among them."""
        self._check_open()
        return commands.available(self._parts.shared.scan(self.cwd))

    def history(self, *, lanes: bool = False) -> Iterator[Event]:
        """Replay the stored session, whole, as events. With ``lanes``, also what happened inside each."""
        self._check_open()
        return replay(self.id, self._parts.archive.read(lanes=lanes))

    def close(self) -> None:
        """Cancel what is running, wait for it, and end what the session started. May be called twice."""
        self._begin_close()
        if self._is_calling:
            threading.Thread(target=self.close, name="anvil-close", daemon=True).start()
            return
        self._parts.close()
        self._on_close(self)

    def _begin_close(self) -> None:
        self._closed = True
        self._parts.begin_close()

    @property
    def _is_calling(self) -> bool:
        """Whether the caller is this session's sink, whose thread cannot wait for its own end."""
        return self._parts.actor.is_current

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(_CLOSED)
