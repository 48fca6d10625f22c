"""A model that tries everything, wherever it is, and fails in every way that a model can."""

import json

from anvil.core.model import ModelFailure, ModelTraits, Remark, Retrying, TextArrived, ThoughtArrived
from anvil.core.values import ModelReply, ToolCall, Usage
from tests.simulation.history import NEVER, Call, Step

SYSTEM = "You are simulated."
USAGE = Usage(input_tokens=80, output_tokens=20)
LANE_MODES = ("readOnly", "inherit", "worktree")


def is_turn(request):
    """A summary has a system prompt of its own, or is asked for in the last message."""
    return request.system == SYSTEM and "Summarize" not in str(request.entries[-1])


class SeededModel:
    """It serves one prompt or one lane."""

    name = "simulated::model"
    traits = ModelTraits()

    def __init__(self, dice, history, stage, conversation):
        self.context_window = history.scenario.context_window
        self._dice = dice
        self._history = history
        self._stage = stage
        self.serve(conversation)

    def serve(self, conversation):
        self._conversation = conversation
        self._steps_left = self._dice.choice((0, 1, 1, 2) if conversation.parent else (1, 1, 2, 3))

    def start(self, request, stream):
        conversation, for_turn = self._conversation, is_turn(request)
        moment = self._history.note(f"{conversation} asks for a {'turn' if for_turn else 'summary'}")
        conversation.requests.append((moment, request))
        conversation.released, conversation.last_word = False, NEVER
        if conversation.parent and len(conversation.requests) == 1:
            stream.token.on_cancel(lambda: self._see_signal(conversation))
        chatter = TextArrived("so"), ThoughtArrived("hm"), Retrying(1, 0.5, "Busy."), Remark("warning", "Oh.")
        self._send(self._dice.sample(chatter, self._dice.randint(0, 2)), stream, for_turn)

    def release(self):
        self._conversation.released = True

    def _see_signal(self, conversation):
        conversation.signalled = self._history.note(f"{conversation} is signalled")

    def _send(self, chatter, stream, is_turn):
        def deliver():
            if stream.token.cancelled and self._dice.random() < 0.7:  # Or it was already on its way.
                return
            if chatter:
                stream.deliver(chatter[0])
                self._send(chatter[1:], stream, is_turn)
            else:
                stream.deliver(self._last_word(is_turn))

        self._stage.after(self._dice.choice((0, 0, 0.25, 1)), deliver)

    def _last_word(self, is_turn):
        dice, conversation = self._dice, self._conversation
        if dice.random() < self._history.scenario.model_failures:
            kind = dice.choice(("overflow", "overflow", "rejected", "other"))
            conversation.last_word = self._history.note(f"the model fails {conversation}: {kind}")
            return ModelFailure("The model failed.", kind)
        conversation.last_word = moment = self._history.note(f"the model answers {conversation}")
        conversation.spent += USAGE.input_tokens + USAGE.output_tokens
        if not is_turn:
            return ModelReply("Things happened.", usage=USAGE)
        if 0 < conversation.token_budget <= conversation.spent:
            conversation.exhausted = min(conversation.exhausted, moment)
        text = f"{conversation} says {moment}." if dice.random() < 0.95 else ""
        conversation.said.append((moment, text))
        if not self._steps_left:
            return ModelReply(text, usage=USAGE)
        self._steps_left -= 1
        size = dice.randint(1, 4) if conversation.parent else dice.choice((1, 2, 3, 4, 5, 8, 11))
        step = Step([self._call() for _ in range(size)], moment)
        self._history.steps.append(step)
        self._history.note("with the calls " + ", ".join(f"{call.key} {call.kind}" for call in step.calls))
        stop = dice.choice(("max_tokens", "refusal")) if dice.random() < 0.04 else "end_turn"
        calls = tuple(map(self._written, step.calls))
        return ModelReply(
            text, calls=calls, stop=stop, usage=USAGE, provider_data=len(self._history.steps) - 1
        )

    def _call(self):
        calls = self._history.calls
        scenario = self._history.scenario
        kind = self._dice.choice(scenario.calls)
        attempts = self._dice.choice(scenario.attempts) if kind == "worktree" else 1
        call = Call(f"<{len(calls)}>", kind, self._conversation, attempts)
        calls[call.key] = call
        return call

    def _written(self, call):
        """``provider_data`` comes back untouched, so it names the call whatever becomes of its id."""
        call_id = self._dice.choice(("", "same", call.key, call.key))
        arguments = json.dumps({"key": call.key})
        if call.kind in LANE_MODES:
            return ToolCall(call_id, "task", arguments, call.key)
        if self._dice.random() < 0.04:
            arguments = self._dice.choice((arguments[:-3], "[]"))
        return ToolCall(call_id, call.kind, arguments, call.key)
