"""Asks a model as a session would, and keeps what it delivers."""

import threading

from anvil.core.cancel_token import CancelSource, Flag
from anvil.core.model import ModelFailure, ModelRequest, Stream, ToolSpec
from anvil.core.values import ModelReply, Text, ToolResult, Turn, UserMessage
from tests.support.waiting import PATIENCE

KEY = "sk-secret-for-tests"
HELLO = UserMessage((Text("hello"),))
READ = ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})


class Asked:
    def __init__(self, model, *entries, unpaused=True, **fields):
        self.events, self.source, self.unpaused = [], CancelSource(), Flag()
        self._ended = threading.Event()
        if unpaused:
            self.unpaused.set()
        request = ModelRequest("Be brief.", entries or (HELLO,), **{"tools": (READ,), **fields})
        model.start(request, Stream(self._deliver, self.source.token, self.unpaused, self.source.token))

    def _deliver(self, event):
        self.events.append(event)
        if isinstance(event, ModelReply | ModelFailure):
            self._ended.set()

    def _ending(self, kind):
        assert self._ended.wait(PATIENCE)
        assert isinstance(self.events[-1], kind), self.events[-1]
        return self.events[-1]

    def reply(self):
        return self._ending(ModelReply)

    def failure(self):
        return self._ending(ModelFailure)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def joined(self, kind):
        return "".join(event.text for event in self.of(kind))


def answered(reply):
    """The turn in which the reply's calls ran in reverse order."""
    return Turn(reply, tuple(ToolResult(call.id, f"result of {call.id}") for call in reversed(reply.calls)))


def in_turn(*answers):
    """A script that gives these answers one after another, and then keeps to the last."""
    remaining = list(answers)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]
