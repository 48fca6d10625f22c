"""The real ``anvil`` process, driven line by line as an editor would, with nothing checked or hidden."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import Future

from tests.support.waiting import PATIENCE, eventually

ANVIL = [sys.executable, "-P", "-m", "anvil", "--no-bifrost"]


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code, self.data = error["code"], error.get("data")


class Editor:
    """``choose`` answers each permission request with an option, or leaves it open by returning None."""

    def __init__(self, workspace, log, *flags):
        self.workspace, self.session = workspace, None
        self.frames = []
        self.choose = lambda params: "reject"
        self.reading = threading.Event()  # Clear it to play a client that has stopped reading.
        self.reading.set()
        self._log, self._ids, self._waiting, self._lock = log, itertools.count(1), {}, threading.Lock()
        with log.open("wb") as stderr:
            self.process = subprocess.Popen(
                [*ANVIL, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, cwd=log.parent
            )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def write(self, data):
        with self._lock:
            self.process.stdin.write(data)
            self.process.stdin.flush()

    def send(self, **fields):
        self.write(json.dumps({"jsonrpc": "2.0", **fields}).encode() + b"\n")

    def request(self, method, **params):
        """Returns a future of the result. An error response is raised from it as an ``RpcError``."""
        number = next(self._ids)
        future = self._waiting[number] = Future()
        self.send(id=number, method=method, params=params)
        return future

    def call(self, method, **params):
        return self.request(method, **params).result(PATIENCE)

    def open(self, **params):
        opened = self.call("session/new", **{"cwd": str(self.workspace), "mcpServers": [], **params})
        self.session = opened["sessionId"]
        return opened

    def load(self, session, method="session/load"):
        self.session = session
        return self.call(method, sessionId=session, cwd=str(self.workspace), mcpServers=[])

    def begin(self, text="go", **more):
        return self.request(
            "session/prompt", sessionId=self.session, prompt=[{"type": "text", "text": text}], **more
        )

    def prompt(self, text="go"):
        return self.begin(text).result(PATIENCE)["stopReason"]

    def cancel(self, session=None):
        self.send(method="session/cancel", params={"sessionId": session or self.session})

    def answer(self, frame, option):
        self.send(id=frame["id"], result={"outcome": {"outcome": "selected", "optionId": option}})

    @property
    def questions(self):
        return [frame for frame in self.frames[:] if frame.get("method") == "session/request_permission"]

    def updates(self, *kinds, session=None):
        sent = [frame["params"] for frame in self.frames[:] if frame.get("method") == "session/update"]
        mine = [params["update"] for params in sent if params["sessionId"] == (session or self.session)]
        return [update for update in mine if not kinds or update["sessionUpdate"] in kinds]

    def text(self, session=None):
        return "".join(u["content"]["text"] for u in self.updates("agent_message_chunk", session=session))

    def cards(self, session=None):
        """Each card as the client now shows it, in the order announced."""
        cards = {}
        for update in self.updates("tool_call", "tool_call_update", session=session):
            cards.setdefault(update["toolCallId"], {}).update(update)
        return list(cards.values())

    @property
    def stderr(self):
        """Only once it has exited. Until then a diagnostic may trail the response that it belongs to."""
        assert self.process.poll() is not None, "use await_stderr while the process runs"
        return self._log.read_text()

    def await_stderr(self, words):
        """Returns all of stderr, once it holds these words."""
        eventually(lambda: words in self._log.read_text())
        return self._log.read_text()

    def quit(self):
        """End its input, and return its exit code."""
        self.reading.set()
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        code = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        self.process.stdout.close()
        return code

    def kill(self):
        self.process.kill()
        self.quit()

    def _read(self):
        while self.reading.wait() and (line := self.process.stdout.readline()).endswith(b"\n"):
            frame = json.loads(line)
            self.frames.append(frame)
            if frame.get("method") == "session/request_permission":
                if option := self.choose(frame["params"]):
                    self.answer(frame, option)
            elif "method" not in frame and (future := self._waiting.pop(frame["id"], None)):
                if "error" in frame:
                    future.set_exception(RpcError(frame["error"]))
                else:
                    future.set_result(frame["result"])
        for future in list(self._waiting.values()):
            future.set_exception(EOFError(f"Anvil exited: {self._log.read_text()[-500:]}"))
