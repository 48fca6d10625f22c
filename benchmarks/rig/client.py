"""The least of an ACP client, so that the agent is what gets measured."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.rig.work import Work

_numbers = itertools.count(1)


class BenchmarkError(Exception):
    """The agent did not do the work, so there is no figure to give."""


class Client:
    def __init__(self, process: asyncio.subprocess.Process, workspace: Path, spawned_at: float) -> None:
        assert process.stdin
        assert process.stdout
        self.pid, self.spawned_at = process.pid, spawned_at
        self._stdin, self._stdout = process.stdin, process.stdout
        self._where = {"cwd": str(workspace), "mcpServers": []}
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._said: defaultdict[str, list[str]] = defaultdict(list)
        self._reader = asyncio.create_task(self._read())

    async def call(self, method: str, **params: object) -> Any:
        number = next(self._ids)
        response = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._send(id=number, method=method, params=params)
        await asyncio.wait([response, self._reader], return_when=asyncio.FIRST_COMPLETED)
        if not response.done():
            self._reader.result()
            raise BenchmarkError(f"The agent exited during {method}.")
        if error := response.result().get("error"):
            raise BenchmarkError(f"{method} failed: {error['message']}")
        return response.result()["result"]

    async def open(self) -> str:
        return str((await self.call("session/new", **self._where))["sessionId"])

    async def load(self, session: str) -> str:
        """What the agent said in the replay."""
        await self.call("session/load", sessionId=session, **self._where)
        return self._take_text(session)

    async def close(self, session: str) -> None:
        await self.call("session/close", sessionId=session)

    def cancel(self, session: str) -> None:
        self._send(method="session/cancel", params={"sessionId": session})

    async def prompt(self, session: str, text: str) -> tuple[str, str]:
        """The stop reason, and what the agent said."""
        result = await self.call("session/prompt", sessionId=session, prompt=[{"type": "text", "text": text}])
        return result["stopReason"], self._take_text(session)

    async def run(self, session: str, work: Work, *, ending: str = "end_turn") -> float:
        """Have the work done, check how it ended, and return the seconds that it took."""
        work = msgspec.structs.replace(work, name=f"w{next(_numbers)}", sent_at=time.monotonic())
        reason, said = await self.prompt(session, msgspec.json.encode(work).decode())
        seconds = time.monotonic() - work.sent_at
        if reason != ending or (reason == "end_turn" and said != "".join(work.answer())):
            raise BenchmarkError(f"{work.name} ended with {reason} and the answer {said!r:.300}.")
        return seconds

    def _take_text(self, session: str) -> str:
        return "".join(self._said.pop(session, ()))

    def _send(self, **fields: object) -> None:
        self._stdin.write(msgspec.json.encode({"jsonrpc": "2.0", **fields}) + b"\n")

    async def _read(self) -> None:
        async for line in self._stdout:
            match msgspec.json.decode(line):
                case {"method": "session/update", "params": {"sessionId": session, "update": update}}:
                    if update["sessionUpdate"] == "agent_message_chunk":
                        self._said[session].append(update["content"]["text"])
                case {"method": method, "id": _}:
                    raise BenchmarkError(f"The agent sent {method}, which the work never calls for.")
                case {"id": number} as response:
                    self._waiting.pop(number).set_result(response)
