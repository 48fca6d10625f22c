"""The handle on one session."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_origin

import pykka

from anvil.actors import messages
from anvil.actors.context import CALLERS_LOOP
from anvil.actors.threads import SupervisedActor
from anvil.arguments import checked_mode, checked_timeout
from anvil.core.cancel_token import CancelToken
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
from anvil.core.prompt import Prompt, TypedPrompt, converter_of
from anvil.core.results import storable
from anvil.core.tool import PermissionMode
from anvil.core.values import CheckResult, Usage
from anvil.engine.history import replay
from anvil.prompts import slash_commands
from anvil.reply import Reply
from anvil.sessions.resources import SessionResources

if TYPE_CHECKING:
    import asyncio

# A cancelled prompt ends within about a second. Only a disk that hangs makes it take longer.
STOP_SECONDS = 15
_CLOSED = "The session is closed."

E = TypeVar("E", bound=Event)
Schema = dict[str, Any] | type[Any]  # A JSON Schema, or a type such as a dataclass.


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
        return self._resources.id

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
    def background_commands(self) -> dict[int, str]:
        """The commands that are running in the background, by their ids."""
        return self._resources.commands.running()

    @property
    def ref(self) -> pykka.ActorRef[Any]:
        """The session's actor. It takes ``Prompt``, ``Cancel`` and ``Answer``."""
        return self._actor.actor_ref

    def prompt(
        self,
        content: Content | Sequence[Content],
        *,
        response_schema: Schema | None = None,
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

    def _submit(
        self, prompt: Prompt | None, *, reads_text: bool = True, loop: asyncio.AbstractEventLoop | None = None
    ) -> Reply:
        if self._is_calling:
            raise UsageError(
                "A sink must not wait for its own session. Send anvil.Prompt to session.ref instead."
            )
        context = contextvars.copy_context()
        context.run(CALLERS_LOOP.set, loop)
        reply = Reply(converter_of(prompt), lambda: self._actor.tell(messages.Retract(submission)))
        submission = messages.Submit(prompt, reply._listener(), reads_text, context)
        self._ask(submission)
        return reply

    def _ask(self, message: object) -> None:
        """Send a message and raise the actor's refusal. A sink, on the actor's thread, must not wait."""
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
        response_schema: Schema | None = None,
        schema_name: str = "response",
    ) -> Result:
        """Run a prompt to its end. At ``timeout`` seconds it is cancelled. A failure is a ``PromptError``.

        ``on_permission`` is called on this thread and returns an option. Without it, requests are rejected.
        """
        prompt = _checked_prompt(content, response_schema, schema_name)
        with self._attended(prompt, timeout, on_permission) as reply:
            for event in reply:
                if isinstance(event, PermissionRequested):
                    option = on_permission(event) if on_permission else "unattended"
                    self._actor.tell(messages.Answer(event.request_id, option))
        return reply.result()

    async def arun(
        self,
        content: Content | Sequence[Content],
        *,
        timeout: float | None = None,
        on_permission: Callable[[PermissionRequested], str | Awaitable[str]] | None = None,
        response_schema: Schema | None = None,
        schema_name: str = "response",
    ) -> Result:
        """Run a prompt as ``run`` does, without blocking the event loop. Cancelling the task cancels it.

        ``async`` tools run in this loop, and so does ``on_permission``, which may be ``async`` too.
        """
        import asyncio

        async def decide(request: PermissionRequested) -> None:
            try:
                option = on_permission(request) if on_permission else "unattended"
                option = await option if isinstance(option, Awaitable) else option
            except (Exception, asyncio.CancelledError) as error:
                if decisions.get(request.request_id):  # Otherwise the question was withdrawn.
                    failures.append(error)
                    reply.cancel()
            else:
                self._actor.tell(messages.Answer(request.request_id, option))

        decisions: dict[str, asyncio.Task[None]] = {}  # Tasks, so that a timeout need not wait for a person.
        failures: list[BaseException] = []
        prompt = _checked_prompt(content, response_schema, schema_name)
        with self._attended(prompt, timeout, on_permission, asyncio.get_running_loop()) as reply:
            try:
                async for event in reply:
                    if isinstance(event, PermissionRequested):
                        decisions[event.request_id] = asyncio.create_task(decide(event))
            finally:
                while decisions:
                    decisions.popitem()[1].cancel()
        if failures:
            raise failures[0]
        return reply.result()

    @contextlib.contextmanager
    def _attended(
        self,
        prompt: Prompt,
        timeout: float | None,
        on_permission: object,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Iterator[Reply]:
        """Start a prompt that is cancelled at its timeout, or when an exception leaves the block."""
        timeout = checked_timeout(timeout)
        if on_permission is not None and not callable(on_permission):
            raise UsageError("on_permission must be a function.")
        reply, call_off = self._submit(prompt, reads_text=False, loop=loop), None
        try:
            if timeout is not None:
                call_off = self._resources.runtime.actors.later(timeout, reply.cancel)
            yield reply
        except BaseException:  # Such as Ctrl-C. Nobody would be left to watch the prompt.
            reply.cancel()
            raise
        finally:
            if call_off:
                call_off()

    def check(self, token: CancelToken | None = None) -> CheckResult:
        """Run the session's check now, on this thread, as the end of a prompt would. Nothing is stored.

        Call it between prompts. Raises ``UsageError`` if the session has no check.
        """
        from anvil.sessions.prompt_preparer import SessionPromptPreparer

        self._check_open()
        if not self._resources.settings.check:
            raise UsageError("The session has no check. Open it with check=COMMAND.")
        return SessionPromptPreparer(self._resources, lambda event: None).check(token or CancelToken())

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
            self._resources.on_close.close()
        self._on_close(self)

    def _begin_close(self) -> None:
        """Start to close without waiting, so that many sessions can end side by side."""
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


def _checked_prompt(content: Content | Sequence[Content], schema: Schema | None, name: str) -> Prompt:
    if schema is None:
        return Prompt(content, None, name)
    from anvil.prompts.structured_output import SchemaCheck
    from anvil.tools.host import converted, schema_for

    if isinstance(schema, type) or get_origin(schema):
        described = SchemaCheck(name, schema_for(schema)).schema.schema
        return TypedPrompt(content, described, name, lambda value: converted(value, schema))
    return Prompt(content, SchemaCheck(name, schema).schema.schema, name)
