"""A scripted model, for testing a program that embeds Anvil with no server and no key.

model = ScriptedModel([Call("ticket", id="42"), "Fixed."])
with anvil.Runtime(model=model, tools=[ticket], user_files=False) as runtime:
    assert runtime.new_session().run("Fix ticket 42.").text == "Fixed."
assert model.requests[-1].results == ("The text of ticket 42.",)
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from anvil.core import model, values
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import UsageError, explain
from anvil.core.results import storable
from anvil.providers.registry import ModelSource

__all__ = ["Call", "Request", "ScriptedModel"]


class Call:
    """A call to a tool, in a script."""

    def __init__(self, tool: str, /, **arguments: Any) -> None:
        self.tool = tool
        self.arguments = arguments


class Request(msgspec.Struct, frozen=True):
    """What the model was asked.

    ``agent`` is None for the root. ``prompt`` is the latest message of the user or the parent, ``turn``
    counts the replies since then, and ``results`` answer the last reply's calls, in dispatch order.
    ``steering`` holds what ``Session.steer`` has added since the prompt.
    """

    agent: str | None
    system: str
    prompt: str
    turn: int
    results: tuple[str, ...]
    tools: tuple[str, ...]
    token: CancelToken
    steering: tuple[str, ...] = ()


Line = str | Call | Sequence[str | Call] | Exception
Script = Sequence[Line] | Callable[[Request], Line]


class ScriptedModel(ModelSource):
    """Pass it as the ``model`` of a runtime or a session.

    A script is a list of replies, which each conversation plays from the start, or a function from a
    ``Request`` to a reply. A reply is text, a ``Call``, a list of those, or an exception for a model that
    fails. A function runs on a thread of its own, so it may wait. ``agents`` maps an agent's name to the
    script of its lanes; lanes of other agents use ``script`` if that is a function. ``requests`` collects
    every request.
    """

    name = "scripted::model"

    def __init__(self, script: Script, agents: Mapping[str, Script] | None = None) -> None:
        self.requests: list[Request] = []
        self._scripts: dict[str | None, Script] = {None: script}
        self._scripts.update((agents or {}).items())
        for each in self._scripts.values():
            if not (callable(each) or isinstance(each, list | tuple)):
                raise UsageError("A script is a list of replies, or a function.")

    def open(self, agent: str | None) -> model.Model:
        root = self._scripts[None]
        return _Player(self.requests, agent, self._scripts.get(agent, root if callable(root) else ()))


class _Player:
    name = ScriptedModel.name
    context_window = None
    traits = model.ModelTraits(is_priced=True)  # It spends nothing, so it keeps any limit on cost.

    def __init__(self, requests: list[Request], agent: str | None, script: Script) -> None:
        self._requests = requests
        self._agent = agent
        self._function = script if callable(script) else None
        self._lines: Iterator[Line] = iter(() if callable(script) else script)

    def start(self, request: model.ModelRequest, stream: model.Stream) -> None:
        seen = _simplified(self._agent, request, stream.token)
        self._requests.append(seen)
        if self._function:
            threading.Thread(target=self._play, args=(seen, stream), name="anvil-script", daemon=True).start()
        else:
            self._play(seen, stream)

    def release(self) -> None:
        pass  # It holds no connection.

    def _play(self, request: Request, stream: model.Stream) -> None:
        spent = UsageError(f"The script of {self._agent or 'the root'} has no reply left.")
        try:
            reply = _reply(self._function(request) if self._function else next(self._lines, spent))
        except BaseException as error:
            stream.deliver(model.ModelFailure(explain(error)))
            return
        if reply.text:
            stream.deliver(model.TextArrived(reply.text))
        stream.deliver(reply)


def _reply(line: Line) -> values.ModelReply:
    if isinstance(line, Exception):
        raise line
    items = line if isinstance(line, list | tuple) else [line]
    if not all(isinstance(item, str | Call) for item in items):
        raise UsageError(f"A scripted reply is text, a Call or a list of those, not {line!r:.80}.")
    calls = (item for item in items if isinstance(item, Call))
    return values.ModelReply(
        storable("".join(item for item in items if isinstance(item, str))),
        calls=tuple(
            values.ToolCall("", call.tool, msgspec.json.encode(call.arguments).decode()) for call in calls
        ),
    )


def _simplified(agent: str | None, request: model.ModelRequest, token: CancelToken) -> Request:
    prompt, turns, steering = "", [], list[str]()
    for entry in reversed(request.entries):
        if isinstance(entry, values.Turn):
            turns.append(entry)
        elif entry.steers:
            steering[:0] = (part.text for part in entry.parts if isinstance(part, values.Text))
        elif entry.is_request:
            prompt = "\n".join(part.text for part in entry.parts if not isinstance(part, values.Image))
            break
    results = tuple(result.text for result in turns[0].results) if turns else ()
    tools = tuple(tool.name for tool in request.tools)
    return Request(agent, request.system, prompt, len(turns), results, tools, token, tuple(steering))
