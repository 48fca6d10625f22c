"""What a hook's exit code and output mean. Pure."""

from __future__ import annotations

from typing import Any

import msgspec

from anvil.core.results import clip
from anvil.core.tool import Arguments
from anvil.core.values import Value
from anvil.permissions.policy import Advice

MAX_TEXT_BYTES = 10_000

_TAKE_PLAIN_TEXT = ("SessionStart", "UserPromptSubmit")
_ADVICE = {"allow": Advice.ALLOW, "approve": Advice.ALLOW, "ask": Advice.ASK, "defer": Advice.ASK}


class HookReply(Value, frozen=True):
    """``block`` and ``halt`` are reasons, if it blocks or ends the work. ``failure`` says how it went wrong.

    ``context`` is for the model, and ``message`` for the user.
    """

    block: str | None = None
    halt: str | None = None
    context: str = ""
    message: str = ""
    advice: Advice = Advice.NONE
    new_input: Arguments | None = None
    new_output: str | None = None
    failure: str = ""


def reply_of(event: str, code: int, stdout: str, stderr: str) -> HookReply:
    """Exit code 2 blocks. Any other leaves it to the JSON, and without that only 0 is no failure."""
    answer = _json_object(stdout)
    if answer is None and code not in (0, 2):
        how = f"exit code {code}" if code > 0 else f"signal {-code}"
        advice = Advice.ASK if code in (126, 127) else Advice.NONE  # The shell could not start its command.
        return HookReply(failure=f"ended with {how}. {clip(stderr.strip(), 1000)}".strip(), advice=advice)
    if answer is None and code == 0:
        if event in _TAKE_PLAIN_TEXT:
            return HookReply(context=_text(stdout))
        return HookReply(failure="printed JSON that does not parse." if stdout.lstrip()[:1] == "{" else "")
    answer = answer or {}
    specific = inner if isinstance(inner := answer.get("hookSpecificOutput"), dict) else {}
    decisions = [_text(specific.get("permissionDecision")).lower(), _text(answer.get("decision")).lower()]
    reason = _text(specific.get("permissionDecisionReason")) or _text(answer.get("reason"))
    blocks = code == 2 or "deny" in decisions or "block" in decisions
    output = specific.get("updatedToolOutput", specific.get("updatedMCPToolOutput"))
    return HookReply(
        block=((code == 2 and _text(stderr)) or reason or "It gave no reason.") if blocks else None,
        halt=_text(answer.get("stopReason")) if answer.get("continue") is False else None,
        context=_text(specific.get("additionalContext")),
        message=_text(answer.get("systemMessage")),
        advice=_ADVICE.get(decisions[0] or decisions[1], Advice.NONE),
        new_input=new if isinstance(new := specific.get("updatedInput"), dict) else None,
        new_output=None if output is None else _output_text(output),
    )


def _json_object(stdout: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(stdout, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _text(value: object) -> str:
    return clip(value.strip(), MAX_TEXT_BYTES) if isinstance(value, str) else ""


def _output_text(output: object) -> str:
    """A hook gives a result back in the shape that it got it in."""
    match output:
        case str():
            return output
        case {"stdout": str(text)} | {"file": {"content": str(text)}} | {"result": str(text)}:
            return text
        case {"content": [{"text": str(text)}]} | [{"text": str(text)}]:
            return text
    return msgspec.json.encode(output).decode()
