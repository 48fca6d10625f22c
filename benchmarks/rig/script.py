"""The scripted model's mind: it follows each conversation, checks its results, and times the agent."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass

import msgspec

from benchmarks.rig.work import AnyWork, Call, Fault, Work, complaint

_REPLY = b'{"role":"assistant"'


class Turn(msgspec.Struct, array_like=True):
    """One request. ``overhead`` is the seconds to its last byte from the end of all that it waited for."""

    step: int
    size: int
    overhead: float | None


class Log(msgspec.Struct):
    turns: list[Turn] = []
    wrong: list[str] = []
    faults: int = 0
    streaming: int = 0  # Endless answers that are open now.


@dataclass
class Conversation:
    work: Work
    ready_at: float
    step: int = 0
    calls: tuple[Call, ...] = ()


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_call_id: str = ""

    @property
    def text(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "".join(part.text for part in content)


class _Request(msgspec.Struct):
    messages: list[_Message]


class Script:
    def __init__(self) -> None:
        self.log = Log()
        self._conversations: dict[str, Conversation] = {}
        self._to_be_retried: set[str] = set()

    def hear(self, body: bytes) -> tuple[Conversation, Fault | None]:
        """Take in a request. Raises ``LookupError`` or ``ValueError`` if it continues no scripted work."""
        arrived, messages = time.monotonic(), _latest_messages(body)
        results = [message for message in messages if message.role == "tool"]
        if results:
            talk = self._conversations[results[0].tool_call_id.split("_")[0]]
        else:
            asked = [message.text for message in messages if message.role == "user"][-1]
            # goose writes a preamble of its own into the message.
            work = msgspec.json.decode(asked[asked.index('{"type":') : asked.rindex("}") + 1], type=AnyWork)
            talk = self._conversations[work.name] = Conversation(work, work.sent_at)
        name = talk.work.name
        if name in self._to_be_retried:
            self._to_be_retried.remove(name)
            return talk, None
        answers = [(int(result.tool_call_id.split("_")[-1]), result.text) for result in results]
        if wrong := complaint(talk.calls, answers):
            self.log.wrong.append(f"{name}, step {talk.step}: {wrong}")
        self.log.turns.append(Turn(talk.step, len(body), arrived - talk.ready_at if talk.ready_at else None))
        fault = talk.work.fault(talk.step)
        self.log.faults += fault is not None
        if fault in ("busy", "drop"):
            self._to_be_retried.add(name)
        return talk, fault

    def next_calls(self, talk: Conversation) -> dict[str, Call]:
        """By id. None are left when it is time to answer."""
        talk.calls = tuple(talk.work.calls(talk.step)) if talk.step < talk.work.steps else ()
        talk.step += 1
        talk.ready_at = time.monotonic()
        return {f"{talk.work.name}_{talk.step}_{index}": call for index, call in enumerate(talk.calls)}

    def end(self, talk: Conversation) -> None:
        del self._conversations[talk.work.name]
        if parent := self._conversations.get(talk.work.parent):
            parent.ready_at = time.monotonic()


def _latest_messages(body: bytes) -> list[_Message]:
    """From the model's last reply on. Leaving the rest unread makes step 1,000 as cheap as the first."""
    start = body.rfind(_REPLY)
    if call := re.search(
        rb'"id":"(\w+_)[1-9]\d*"', body[start : start + 200]
    ):  # goose splits a reply by call.
        start = body.rfind(_REPLY, 0, body.rfind(b'"id":"%b0"' % call[1]))
    tail = body if start < 0 else b'{"messages":[' + body[start:]
    return msgspec.json.decode(tail, type=_Request).messages
