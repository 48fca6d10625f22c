"""One session as its client sees it: its prompts, updates, questions, modes and config options."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
import uuid
from collections import deque
from typing import Any, cast

import msgspec

import anvil
from anvil.acp import requests, rpc
from anvil.acp.rpc import Connection, Id, Json, without_nulls
from anvil.acp.updates import Lanes, Translator, commands_update, notification, structured_output, update

logger = logging.getLogger("anvil")

REPLAYED_AT_ONCE = 64  # Each write wakes the writer's thread, which costs more than an event does.

_MODES = [
    ("default", "Ask", "Ask before edits and commands"),
    ("acceptEdits", "Accept edits", "Edit files freely, and ask before commands"),
    ("plan", "Plan", "Change nothing until a plan is approved"),
    ("readOnly", "Read only", "Refuse edits and commands"),
    ("bypassPermissions", "Bypass permissions", "Run everything without asking"),
]
_UNSET = {"value": "default", "name": "Default"}  # The choice of no model, or of no reasoning effort.


class Channel:
    """The sink of one session."""

    session: anvil.Session  # Set as soon as it exists, which is before any event.
    mode: anvil.PermissionMode  # The one that the client was last told of.

    def __init__(
        self, connection: Connection, client: requests.ClientCapabilities, shows_lanes: bool
    ) -> None:
        lanes = Lanes.AS_SESSIONS if isinstance(client.subagents, dict) else Lanes.ON_CARD
        self.translator = Translator(lanes if shows_lanes else Lanes.HIDDEN, client)
        self._client = client
        self._connection = connection
        self._prompts: deque[Id | msgspec.UnsetType] = deque()  # They finish in the order that they came.
        self._questions: dict[str, Id] = {}  # The requests for permission, by their calls.
        self._title: str | None = None
        self._lock = threading.Lock()
        self._was_prompted = False

    @property
    def is_busy(self) -> bool:
        return bool(self._prompts)

    def session_options(self, params: requests.NewSession) -> dict[str, Any]:
        """Return the arguments with which the runtime is to open the session."""
        return {
            "additional_directories": params.additional_directories or (),
            "mcp_servers": params.servers(),
            "instructions": params.instructions(),
            "on_elicitation": self._elicit,
            "elicitation_modes": self._client.elicitation_modes,
            "sink": self,
            "lane_text": self.translator.lanes is Lanes.AS_SESSIONS,
        }

    def prompt(self, request_id: Id | msgspec.UnsetType, params: requests.Prompt) -> None:
        """Start a prompt. The response is sent when it finishes."""
        content, output = list(map(requests.from_block, params.prompt)), params.structured_output
        schema, name = (output.schema, output.schema_name) if output else (None, "response")
        with self._lock:
            self._prompts.append(request_id)
            try:
                self.session.prompt(content, response_schema=schema, schema_name=name)
            except BaseException:
                self._prompts.pop()
                raise
            self._was_prompted = True

    def cancel_request(self, request_id: Id) -> None:
        """Cancel the latest prompt, if it has this id. Any before it has been cancelled already."""
        with self._lock:
            if list(self._prompts)[-1:] == [request_id]:
                self.session.cancel()

    def tell(self, event: anvil.Event) -> None:
        self._connection.notify("session/update", *self.translator.updates(event))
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

    def replay(self) -> None:
        as_sessions = self.translator.lanes is Lanes.AS_SESSIONS
        translator = Translator(Lanes.AS_SESSIONS if as_sessions else Lanes.HIDDEN, self._client, replay=True)
        events = self.session.history(lanes=as_sessions)
        while batch := list(itertools.islice(events, REPLAYED_AT_ONCE)):
            updates = (each for event in batch for each in translator.updates(event))
            self._connection.notify("session/update", *updates)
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
                    self._send(commands_update(commands))
                    self.announce_title()

    def announce_mode(self, *, with_options: bool = True) -> None:
        self.mode = self.session.permission_mode
        self._send(update("current_mode_update", currentModeId=self.mode))
        if with_options:
            self._send(update("config_option_update", configOptions=self.config_options()))

    def announce_title(self) -> None:
        if (title := self.session.title) and title != self._title:
            self._title = title
            self._send(update("session_info_update", title=title))

    def modes(self) -> Json:
        available = [{"id": mode, "name": name, "description": about} for mode, name, about in _MODES]
        return {"currentModeId": self.session.permission_mode, "availableModes": available}

    def config_options(self) -> list[Json]:
        session, model = self.session, self.session.model
        modes = [{"value": mode, "name": name, "description": about} for mode, name, about in _MODES]
        models = [{"value": name, "name": name} for name in session.model_choices]
        options = [
            _select("permission_mode", "Permissions", "mode", session.permission_mode, modes),
            _select("model_selection", "Model", "model", model, models if model else [_UNSET, *models]),
        ]
        if efforts := session.reasoning_efforts:
            current = session.reasoning_effort if session.reasoning_effort in efforts else None
            choices = [_UNSET, *({"value": effort, "name": effort.capitalize()} for effort in efforts)]
            options.append(_select("reasoning_effort", "Reasoning effort", "thought_level", current, choices))
        return options

    def set_option(self, option: str, value: str) -> None:
        chosen = None if value == _UNSET["value"] else value
        match option:
            case "permission_mode":
                self.session.permission_mode = cast(anvil.PermissionMode, value)  # The setter checks it.
                self.announce_mode(with_options=False)
            case "model_selection":
                if chosen is not None:
                    self.session.model = chosen
            case "reasoning_effort":
                self.session.reasoning_effort = chosen
            case _:
                raise anvil.UsageError(f"There is no config option {option!r:.100}.")

    def _ask(self, event: anvil.PermissionRequested) -> None:
        def answer(result: object) -> None:
            with contextlib.suppress(anvil.ClosedError):
                match result:
                    case {"outcome": {"outcome": "selected", "optionId": str(option)}}:
                        self.session.answer(event.request_id, option)
                    case _:
                        self.session.answer(event.request_id, "reject")

        request_id = self._connection.ask(
            "session/request_permission", self.translator.permission(event), answer
        )
        self._questions[event.call.call_id] = request_id

    def _elicit(self, question: anvil.Elicitation, token: anvil.CancelToken) -> dict[str, Any] | None:
        """Ask an MCP server's question, and block until the client answers or it is withdrawn."""
        params: Json = {"sessionId": self.session.id, "message": f"{question.server}: {question.message}"}
        if question.url is None:
            params |= {"mode": "form", "requestedSchema": question.schema}
        else:
            params |= {"mode": "url", "url": question.url, "elicitationId": str(uuid.uuid4())}
        answers: queue.SimpleQueue[object] = queue.SimpleQueue()
        request_id = self._connection.ask("elicitation/create", params, answers.put)

        def withdraw() -> None:
            self._connection.withdraw(request_id)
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

    def _send(self, change: Json) -> None:
        self._connection.notify("session/update", notification(self.session.id, change))


def _select(
    option: str, name: str, category: str, current: str | None, choices: list[dict[str, str]]
) -> Json:
    about = {"type": "select", "id": option, "name": name, "category": category}
    return {**about, "currentValue": current or _UNSET["value"], "options": choices}


def _response(result: anvil.Result) -> Json | rpc.Error:
    meta: Json = {"usage": without_nulls(**msgspec.structs.asdict(result.usage))}
    if result.stop_reason == "error":
        return rpc.Error(rpc.INTERNAL_ERROR, result.error or "The prompt failed.", {"anvil": meta})
    if result.structured_output:
        meta["structuredOutput"] = structured_output(result.structured_output)
    usage = {
        "inputTokens": result.usage.input_tokens,  # The cached ones are among them.
        "outputTokens": result.usage.output_tokens,
        "totalTokens": result.usage.input_tokens + result.usage.output_tokens,
        "cachedReadTokens": result.usage.cached_tokens,
    }
    return {"stopReason": result.stop_reason, "usage": usage, "_meta": {"anvil": meta}}
