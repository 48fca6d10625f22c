"""What the engine says to a model, as when it repeats itself or its reply is no answer and no step. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import msgspec

from anvil.core.errors import AnvilError, StopError
from anvil.core.records import OutputSchema
from anvil.core.values import Hint, ModelReply, Outcome, UserMessage, Value
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.step import Call

LONGEST_CYCLE = 5  # In steps.
TELL_EVERY = 3  # Rounds.
MOST_IN_A_ROW = 3  # Faulty replies.
LAST_TURN = "This is your last turn. Call no more tools: answer now with what you have found."


def schema_wanted(output: OutputSchema) -> Hint:
    schema = msgspec.json.encode(output.schema).decode()
    return Hint(f"When you are done, answer with only JSON that fits this JSON Schema:\n{schema}")


def correction(errors: Sequence[str]) -> UserMessage:
    listed = "\n".join(f"- {error}" for error in errors)
    return hint(f"Your answer does not fit the JSON Schema:\n{listed}\nAnswer again, with only the JSON.")


def hint(text: str) -> UserMessage:
    return UserMessage((Hint(text),))


class Cycles:
    """Notices that one prompt or lane takes the same steps again and again."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=LONGEST_CYCLE)
        # For each length of cycle, how many steps in a row were the same as the one that far back.
        self._matches = dict.fromkeys(range(1, LONGEST_CYCLE + 1), 0)

    def advice(self, calls: Sequence[Call], outcomes: Sequence[Outcome], max_repeats: int) -> str | None:
        """What to tell the model after a step. Raises ``StopError`` at ``max_repeats``."""
        step = hash(frozenset(map(_fingerprint, calls, outcomes)))
        for length, matches in self._matches.items():
            is_same = length <= len(self._recent) and self._recent[-length] == step
            self._matches[length] = matches + 1 if is_same else 0
        self._recent.append(step)
        length = max(self._matches, key=lambda length: self._matches[length] // length)
        repeats, into_next_round = divmod(self._matches[length], length)
        what = "step" if length == 1 else f"{length} steps"
        if 0 < max_repeats <= repeats:
            cause = f"The model took the same {what} {repeats + 1} times, with the same results"
            raise StopError("max_turn_requests", f"{cause} (--max-repeats).")
        if into_next_round or (repeats + 1) % TELL_EVERY:
            return None
        return (
            f"You have repeated the same {what} {repeats + 1} times, with the same results. Unless you are "
            "waiting for something to change, try something different, or answer with what you have."
        )


def _fingerprint(call: Call, outcome: Outcome) -> tuple[object, ...]:
    """Identify a call with its result, whatever the order of its arguments or its ``description``."""
    arguments = {name: value for name, value in call.arguments.items() if name != "description"}
    return call.card.tool, msgspec.json.encode(arguments, order="sorted"), outcome.text, outcome.images


class Fault(Value, frozen=True):
    """What is wrong with a reply."""

    cause: str  # For the user, after "The model".
    advice: str  # For the model.


_CUT = Fault(
    "was cut off in a tool call by its limit of output tokens",
    "Your reply was cut off at the output limit, so none of its calls was run. Make smaller calls: for "
    "a long file, write its first part and add the rest with edits.",
)
_MALFORMED = Fault(
    "made a malformed tool call",
    "Your tool call was malformed, so it was not run. Make it again, with arguments that fit the schema.",
)
_WRITTEN_AS_TEXT = Fault(
    "wrote a tool call as text instead of making it",
    "You wrote a tool call as text, so it was not run. Make it as a real tool call. If it was only an "
    "example, answer again with it in a code block and your explanation after it.",
)
_EMPTY = Fault(
    "gave an empty reply",
    "Your reply was empty. Go on with the job or, if it is done, give your answer.",
)
_UNFINISHED = Fault(
    "ended its reply as if more were to come",
    "Your reply ended as if a tool call or more text would follow, but none arrived. Make the call now or, "
    "if the job is done, give your whole answer.",
)
_ONLY_REASONING = Fault(
    "gave only reasoning, with no answer and no tool call",
    "You gave only reasoning, which does nothing. Think briefly, then make a tool call or give your answer.",
)


class Recovery:
    """Counts the faulty replies that one prompt or lane has had in a row."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._was_unfinished = False

    def judge(self, reply: ModelReply, config: PromptConfig) -> Fault | None:
        """Return a reply's fault, if it has one. Raises ``AnvilError`` once the model has had its tries."""
        fault = _fault_of(reply, config)
        if not fault and reply.may_be_unfinished and reply.stop == "end_turn":
            self._was_unfinished = not self._was_unfinished  # Some servers end every answer that way.
            return _UNFINISHED if self._was_unfinished else None
        self._was_unfinished &= not reply.calls
        self._in_a_row = self._in_a_row + 1 if fault else 0
        if fault and self._in_a_row > MOST_IN_A_ROW:
            cause = f"The model {fault.cause}, after {MOST_IN_A_ROW} attempts to put it right."
            raise AnvilError(f"{cause} {reply.explanation}".rstrip())
        return fault


def _fault_of(reply: ModelReply, config: PromptConfig) -> Fault | None:
    is_cut = reply.stop == "max_tokens"
    if reply.stop == "refusal":
        return None
    if reply.calls:
        return _CUT if is_cut else None
    if reply.malformed:
        return _MALFORMED
    if not reply.text.strip():
        return _ONLY_REASONING if reply.reasoning.strip() else _EMPTY
    if config.tools and any(mark in reply.text for mark in ("<", "{", "=", "[TOOL_CALLS]", "```tool_")):
        from anvil.engine.text_calls import holds_a_call

        if holds_a_call(reply.text, config.tools, answers_in_json=config.output is not None):
            return _CUT if is_cut else _WRITTEN_AS_TEXT
    return None
