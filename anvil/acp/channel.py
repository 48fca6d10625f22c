"""One session as its client sees it: the sink that turns events into frames."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

import anvil
from anvil.acp import options, requests, wire
from anvil.acp.requests import from_block
from anvil.acp.rpc import Connection, Id
from anvil.acp.updates import Lanes, Translator, commands_update, structured_output

logger = logging.getLogger("anvil")

REPLAYED_AT_ONCE = 64  # Each write wakes the writer's thread, which costs more than an event does.


class Channel:
    session: anvil.Session  # Set as soon as it exists, which is before any event.
    mode: anvil.PermissionMode  # The one that the client was last told of.

    def __init__(self, connection: Connection, lanes: Lanes, client: requests.ClientCapabilities) -> None:
        self.translator = Translator(lanes, client)
        self._client = client
        self._connection = connection
        self._lanes = lanes
        self._prompts: deque[Id | msgspec.UnsetType] = deque()  # They finish in the order that they came.
        self._questions: dict[str, Id] = {}  # The requests for permission, by their calls.
        self._title: str | None = None
        self._lock = threading.Lock()
        self._was_prompted = False

    @property
    def is_busy(self) -> bool:
        return bool(self._prompts)

    def prompt(self, request_id: Id | msgspec.UnsetType, params: requests.Prompt) -> None:
        """The response is sent when the prompt finishes."""
        content, output = [from_block(block) for block in params.prompt], params.structured_output
        with self._lock:
            self._prompts.append(request_id)
            try:
                if output:
                    self.session.prompt(
                        content, response_schema=output.schema, schema_name=output.schema_name
                    )
                else:
                    self.session.prompt(content)
            except BaseException:
                self._prompts.pop()
                raise
            self._was_prompted = True

    def cancel_request(self, request_id: Id) -> None:
        """Only the latest prompt can be in need of it, since a prompt is taken only after a cancel."""
        with self._lock:
            if list(self._prompts)[-1:] == [request_id]:
                self.session.cancel()

    def elicit(self, question: anvil.Elicitation, token: anvil.CancelToken) -> dict[str, Any] | None:
        return elicit(self._connection, self.session.id, question, token)

    def tell(self, event: anvil.Event) -> None:
        self._send(self.translator.updates(event))
        if isinstance(event, anvil.CallFinished) and self.session.permission_mode != self.mode:
            self.announce_mode()  # A plan was approved.
        match event:
            case anvil.PermissionRequested():
                self._ask(event)
            case anvil.CallFinished(call_id=call_id) if call_id in self._questions:
                self._connection.withdraw(self._questions.pop(call_id))
            case anvil.PromptStarted(lane=None):
                self.announce_title()
            case anvil.Notice(text=text):
                logger.warning("%s", text)
            case anvil.PromptFinished(result=result):
                while self._questions:
                    self._connection.withdraw(self._questions.popitem()[1])
                self._connection.respond(self._prompts.popleft(), _response(result))
        if self._connection.writer.is_behind:
            self._connection.writer.throttle(self.session.pause, self.session.unpause)

    def update(self, update: wire.Update) -> None:
        self._send([wire.Notification(self.session.id, update)])

    def replay(self) -> None:
        as_sessions = self._lanes is Lanes.AS_SESSIONS
        translator = Translator(Lanes.AS_SESSIONS if as_sessions else Lanes.HIDDEN, self._client, replay=True)
        events = self.session.history(lanes=as_sessions)
        while batch := list(itertools.islice(events, REPLAYED_AT_ONCE)):
            self._send(update for event in batch for update in translator.updates(event))
            if self._connection.writer.is_behind:
                self._connection.writer.wait()
        self.translator.ids.prompts = translator.ids.prompts
        self.announce_title()

    def skip_replay(self) -> None:
        """Go on with the ids of messages where a replay would have ended."""
        for event in self.session.history():
            self.translator.ids.follow(event)

    def announce(self, due: float) -> None:
        """Send the commands and the title at the time ``due``, unless a prompt has by then done so."""
        time.sleep(max(due - time.monotonic(), 0))
        with contextlib.suppress(anvil.ClosedError):
            commands = () if self._was_prompted else self.session.commands()
            with self._lock:
                if not self._was_prompted:
                    self.update(commands_update(commands))
                    self.announce_title()

    def announce_mode(self) -> None:
        self.mode = self.session.permission_mode
        self.update(wire.CurrentModeUpdate(self.mode))
        self.update(wire.ConfigOptionUpdate(options.config_options(self.session)))

    def announce_title(self) -> None:
        if (title := self.session.title) and title != self._title:
            self._title = title
            self.update(wire.SessionInfoUpdate(title))

    def _ask(self, event: anvil.PermissionRequested) -> None:
        def answer(result: object) -> None:
            with contextlib.suppress(anvil.ClosedError):
                self.session.answer(event.request_id, requests.chosen_option(result))

        params = self.translator.permission(event)
        self._questions[event.call.call_id] = self._connection.ask(
            "session/request_permission", params, answer
        )

    def _send(self, notifications: Iterable[wire.Notification]) -> None:
        self._connection.notify("session/update", *notifications)


def _response(result: anvil.Result) -> object:
    known = {name: value for name, value in msgspec.structs.asdict(result.usage).items() if value is not None}
    meta: dict[str, object] = {"usage": known}
    if result.stop_reason == "error":
        return wire.Error(wire.INTERNAL_ERROR, result.error or "The prompt failed.", {"anvil": meta})
    if result.structured_output:
        meta["structuredOutput"] = structured_output(result.structured_output)
    read, written = result.usage.input_tokens, result.usage.output_tokens
    usage = wire.Usage(read, written, read + written, result.usage.cached_tokens)
    return {"stopReason": result.stop_reason, "usage": usage, "_meta": {"anvil": meta}}


def elicit(
    connection: Connection, session_id: str, question: anvil.Elicitation, token: anvil.CancelToken
) -> dict[str, Any] | None:
    """Blocks until the client answers, or the question is withdrawn."""
    params: dict[str, Any] = {"sessionId": session_id, "message": f"{question.server}: {question.message}"}
    if question.url is None:
        params |= {"mode": "form", "requestedSchema": question.schema}
    else:
        params |= {"mode": "url", "url": question.url, "elicitationId": str(uuid.uuid4())}
    answers: queue.SimpleQueue[object] = queue.SimpleQueue()
    request_id = connection.ask("elicitation/create", params, answers.put)

    def withdraw() -> None:
        connection.withdraw(request_id)
        answers.put(None)

    token.on_cancel(withdraw)
    match answers.get():
        case {"action": "accept", "content": dict(values)}:
            return values
        case {"action": "accept"}:
            return {}
        case {"action": "decline"}:
            return None
    raise anvil.CancelledError("The question was not answered.")
