"""The scripted model's process: a Chat Completions server on loopback.

It prints its port. Each line on stdin makes it print its log and start a new one. It ends with its stdin.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
from typing import Any

from msgspec.json import encode

from benchmarks.rig.script import Log, Script
from benchmarks.rig.work import Call, Endless

ASKS_FOR_A_TITLE = b'"content":"Summarize this '  # goose does, for its cards. It is answered at once.
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"


class Model:
    def __init__(self, script: Script) -> None:
        self._script = script

    async def serve(self) -> None:
        # asyncio sets TCP_NODELAY. The limit is high so that reading a long request never pauses.
        server = await asyncio.start_server(self.converse, "127.0.0.1", 0, backlog=4096, limit=1 << 26)
        print(server.sockets[0].getsockname()[1], flush=True)
        asyncio.get_running_loop().add_reader(0, self._print_log)
        await server.serve_forever()

    def _print_log(self) -> None:
        if not os.read(0, 1):
            os._exit(0)
        log, self._script.log = self._script.log, Log(streaming=self._script.log.streaming)
        print(encode(log).decode(), flush=True)

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"POST /v1/chat/completions "):
                    await self._reply(body, reader, writer)
                elif head.startswith(b"POST /bare "):
                    writer.write(_whole(STREAM, _ending("stop", 0)))
                else:
                    writer.write(_refusal(404, "The scripted model serves only chat completions."))

    async def _reply(self, body: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if ASKS_FOR_A_TITLE in body[:200]:
            writer.write(_whole(STREAM, _text("a call") + _ending("stop", len(body))))
            return
        try:
            talk, fault = self._script.hear(body)
        except (LookupError, ValueError) as error:
            self._script.log.wrong.append(f"A request continues no scripted work: {error!r}")
            writer.write(_refusal(400, "That is not in the script."))
            return
        if talk.work.latency:
            await asyncio.sleep(talk.work.latency)
        if fault == "busy":
            writer.write(_refusal(503, "A scripted fault."))
        elif fault == "drop":
            writer.write(_whole(STREAM, _ending("stop", 0))[:-200])
            writer.close()
        elif fault == "refuse":
            self._script.end(talk)
            writer.write(_refusal(400, "A scripted fault."))
        elif calls := self._script.next_calls(talk):
            writer.write(_whole(STREAM, _calls(calls) + _ending("tool_calls", len(body))))
        else:
            self._script.end(talk)
            if isinstance(talk.work, Endless):
                await self._go_on(talk.work.interval, reader, writer)
            else:
                text = b"".join(map(_text, talk.work.answer()))
                writer.write(_whole(STREAM, text + _ending("stop", len(body))))

    async def _go_on(
        self, interval: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        writer.write(STREAM + b"connection: close\r\n\r\n")
        self._script.log.streaming += 1
        while not (reader.at_eof() or writer.is_closing()):
            writer.write(_text("word "))
            await asyncio.sleep(interval)
        self._script.log.streaming -= 1


def _whole(head: bytes, body: bytes) -> bytes:
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)


def _refusal(status: int, message: str) -> bytes:
    head = b"HTTP/1.1 %d Refused\r\ncontent-type: application/json\r\n" % status
    return _whole(head, encode({"error": {"message": message}}))


def _event(delta: dict[str, Any], finish: str | None = None, **more: object) -> bytes:
    chunk = {"id": "scripted", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return b"data: %b\n\n" % encode({**chunk, "choices": [choice], **more})


@functools.lru_cache
def _text(text: str) -> bytes:
    return _event({"role": "assistant", "content": text})


def _calls(calls: dict[str, Call]) -> bytes:
    listed = [
        {
            "index": index,
            "id": call_id,
            "type": "function",
            "function": {"name": call.tool, "arguments": encode(call.arguments).decode()},
        }
        for index, (call_id, call) in enumerate(calls.items())
    ]
    return _event({"role": "assistant", "tool_calls": listed})


def _ending(finish: str, request_size: int) -> bytes:
    tokens = request_size // 4
    usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
    return _event({}, finish, usage=usage) + b"data: [DONE]\n\n"


if __name__ == "__main__":
    asyncio.run(Model(Script()).serve())
