"""A program that embeds Anvil as a bot would: no store, and events that never leave the process.

It is run by path, with the measured Python. Its orders and each prompt's outcome are framed as in ACP, so
that one client can drive either.
"""

from __future__ import annotations

import json
import sys
import threading
from typing import Any

import anvil


class Host:
    def __init__(self, runtime: anvil.Runtime) -> None:
        self._runtime = runtime
        self._sessions: dict[str, anvil.Session] = {}
        self._prompts: dict[str, int] = {}
        self._writing = threading.Lock()

    def obey(self, order: dict[str, Any]) -> None:
        params, result = order["params"], {}
        match order["method"]:
            case "session/new":
                session = self._runtime.new_session(params["cwd"], sink=self)
                self._sessions[session.id] = session
                result = {"sessionId": session.id}
            case "session/close":
                self._sessions.pop(params["sessionId"]).close()
            case "session/cancel":
                return self._sessions[params["sessionId"]].cancel()
            case "session/prompt":
                self._prompts[params["sessionId"]] = order["id"]
                return self._sessions[params["sessionId"]].ref.tell(anvil.Prompt(params["prompt"][0]["text"]))
        return self._send(id=order["id"], result=result)

    def tell(self, event: anvil.Event) -> None:
        if isinstance(event, anvil.PromptFinished):
            result, session = event.result, event.session_id
            update = {
                "sessionUpdate": "agent_message_chunk",
                "content": {"text": result.error or result.text},
            }
            self._send(method="session/update", params={"sessionId": session, "update": update})
            self._send(id=self._prompts.pop(session), result={"stopReason": result.stop_reason})

    def _send(self, **fields: object) -> None:
        with self._writing:
            print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    with anvil.Runtime(permission_mode="bypassPermissions", no_bifrost=True) as runtime:
        host = Host(runtime)
        for line in sys.stdin:
            host.obey(json.loads(line))
