"""The scripted work: the calls that the model makes, and the results that it must get back. Pure.

A prompt is a piece of work as JSON, so the model needs no setting up and a lane is work like any other.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

FILES = {f"file-{number}.txt": f"This is the text of file {number}." for number in range(10)}
WINDOW = 6
ERROR = "Error:"

Agent = Literal["anvil", "fast-agent", "goose"]
Fault = Literal["busy", "drop", "refuse"]


class Call(msgspec.Struct, frozen=True):
    """``expect`` is the whole result, or with ``is_prefix`` its start."""

    tool: str
    arguments: dict[str, Any]
    expect: str
    is_prefix: bool = False
    is_serial: bool = False

    def accepts(self, result: str) -> bool:
        if result.startswith(ERROR) and self.expect != ERROR:
            return False
        return result.startswith(self.expect) if self.is_prefix else result == self.expect


class Work(msgspec.Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """``steps`` replies with calls, then an answer. Each reply takes ``latency`` seconds."""

    name: str = ""
    parent: str = ""
    sent_at: float = 0  # By the monotonic clock, which processes share. 0 if the work may have had to queue.
    steps: int = 0
    latency: float = 0
    fault_rate: float = 0
    agent: Agent = "anvil"  # Each has its own names for its tools.

    def calls(self, step: int) -> list[Call]:
        """In the order in which the model lists them."""
        raise NotImplementedError

    def answer(self) -> list[str]:
        """In chunks."""
        return [f"{self.name} is done."]

    def fault(self, step: int) -> Fault | None:
        """Only a lane is refused for good, so every prompt must still end in its answer."""
        if self._draw(f"request {step}") >= self.fault_rate:
            return None
        faults: tuple[Fault, ...] = ("busy", "drop", "refuse") if self.parent else ("busy", "drop")
        return faults[int(self._draw(f"kind {step}") * len(faults))]

    def _draw(self, question: str) -> float:
        return int.from_bytes(hashlib.sha256(f"{self.name} {question}".encode()).digest()[:4]) / 2**32

    def _read(self, path: str, text: str) -> Call:
        if self.agent == "fast-agent":
            return Call("read_text_file", {"path": path}, text)
        return Call("read_file", {"file_path": path}, text)

    def _read_any(self, step: int) -> Call:
        if self._draw(f"read {step}") < self.fault_rate:
            return Call("read_file", {"file_path": "missing.txt"}, ERROR, is_prefix=True)
        return self._read(*list(FILES.items())[step % len(FILES)])

    def _write(self, path: str, text: str) -> Call:
        return Call("write_file", {"file_path": path, "content": text}, "", is_prefix=True, is_serial=True)

    def _lane(self, work: Work, step: int, index: int) -> Call:
        lane = msgspec.structs.replace(
            work,
            name=f"{self.name}l{step}x{index}",
            parent=self.name,
            sent_at=time.monotonic() if index < WINDOW else 0,
            agent=self.agent,
        )
        prompt, answer = msgspec.json.encode(lane).decode(), "".join(lane.answer())
        if self.agent == "goose":
            return Call("delegate", {"instructions": prompt}, answer)
        if self.agent == "fast-agent":
            return Call("subagent", {"message": prompt}, answer, is_prefix=True)  # It adds a note.
        arguments = {"description": lane.name, "prompt": prompt, "subagent_type": "explore"}
        if any(lane.fault(turn) == "refuse" for turn in range(lane.steps + 1)):
            return Call("task", arguments, ERROR, is_prefix=True)
        return Call("task", arguments, answer)


class Reads(Work, frozen=True):
    """One read a step."""

    def calls(self, step: int) -> list[Call]:
        return [self._read_any(step)]


class Writes(Work, frozen=True):
    """One write a step."""

    def calls(self, step: int) -> list[Call]:
        return [self._write(f"{self.name}.txt", f"Written at step {step}.")]


class Fixed(Work, frozen=True):
    """The same calls at each step."""

    listed: list[Call]

    def calls(self, step: int) -> list[Call]:
        return self.listed


class Flood(Work, frozen=True):
    """An answer in many chunks, sent as fast as they are taken."""

    chunks: int

    def answer(self) -> list[str]:
        return [f"word{number % 100} " for number in range(self.chunks)]


class Endless(Work, frozen=True):
    """An answer that goes on, a chunk every ``interval`` seconds, until the agent hangs up."""

    interval: float


class Lanes(Work, frozen=True):
    """At each step, ``count`` lanes that do the same work."""

    count: int
    each: AnyWork

    def calls(self, step: int) -> list[Call]:
        return [self._lane(self.each, step, index) for index in range(self.count)]


class Mixed(Work, frozen=True):
    """Each step lists a read and lanes ahead of the write that all of them must see."""

    lanes: int

    @property
    def turns(self) -> int:
        """The requests that it takes, with those of its lanes."""
        return 1 + self.steps * (1 + sum(3 - index % 2 for index in range(self.lanes)))

    def calls(self, step: int) -> list[Call]:
        path, text = f"{self.name}.txt", f"Written by {self.name} at step {step}."
        read = self._read(path, text)
        lane = Fixed([read], latency=self.latency, fault_rate=self.fault_rate)
        # Even lanes take a step more, so lanes do not end in the order in which they began.
        lanes = [
            self._lane(msgspec.structs.replace(lane, steps=2 - index % 2), step, index)
            for index in range(self.lanes)
        ]
        return [read, *lanes, self._write(path, text), self._read_any(step)]


AnyWork = Work | Reads | Writes | Fixed | Flood | Endless | Lanes | Mixed


def complaint(calls: Sequence[Call], results: Sequence[tuple[int, str]]) -> str | None:
    """What is wrong with a step's results. Each comes with the position of the call that it answers."""
    order = sorted(range(len(calls)), key=lambda index: not calls[index].is_serial)
    if (answered := [index for index, _ in results]) != order:
        return f"results came for the calls {answered}, not {order}"
    for index, text in results:
        if not calls[index].accepts(text):
            return f"call {index} ({calls[index].tool}) gave {text!r:.300}, not {calls[index].expect!r}"
    return None
