"""A user who prompts, answers late, twice or never, and interrupts at any moment."""

from anvil.actors import messages as m
from anvil.core import events
from anvil.core.prompt import Prompt
from tests.simulation.history import NEVER, Conversation, Question
from tests.simulation.scenario import MODES

OPTIONS = ("allow", "allow", "allow", "allow_always", "reject", "nonsense")


class User:
    """It outlives a kill."""

    def __init__(self, dice, history):
        self.mode = history.scenario.mode
        self.submitted = {}  # The prompts, by their text.
        self._dice = dice
        self._history = history
        self._prompts_left = history.scenario.prompts
        self._lanes = {}

    def attach(self, stage, root):
        self.closed = self.pulled_the_plug = False
        self._stage, self._root = stage, root
        self._submissions = []
        self._prompt()

    @property
    def waiting(self):
        return any(prompt.finished == NEVER and not prompt.killed for prompt in self._history.prompts)

    def maybe_interrupt(self):
        if self.waiting and self._dice.random() < self._history.scenario.whims:
            cancels = (self._cancel, self._cancel, self._retract, self._cancel_lane, self._cancel_lane)
            others = (self._set_mode, self._set_mode, self._prompt, self._answer_nothing)
            whim = self._dice.choice((*cancels, *others, self._dice.choice((self._close, *[self._kill] * 3))))
            self._stage.after(self._dice.choice((0, 0, 0.375)), whim)

    def cancel_soon(self):
        self._stage.after(0.125, self._cancel)

    def _prompt(self):
        def taken(refusal):
            if refusal is None:
                prompt.started = self._history.note(f"{prompt} is taken")
                self._history.prompts.append(prompt)
                self._prompts_left -= 1

        prompt = Conversation(f"prompt {len(self.submitted)}")
        self.submitted[prompt.name] = prompt
        submission = m.Submit(Prompt(prompt.name), lambda event: self._see(prompt, event))
        self._submissions.append((submission, prompt))
        self._send(f"sends {prompt}", submission, taken)

    def _cancel(self):
        self._send("cancels", m.Cancel(), lambda _: self._see_cancel(self._history.prompts))
        if self._prompts_left > 0 and self._dice.random() < 0.5:
            self._prompt()

    def _retract(self):
        submission, prompt = self._dice.choice(self._submissions)
        self._send(f"retracts {prompt}", m.Retract(submission), lambda _: self._see_cancel([prompt]))

    def _cancel_lane(self):
        lane_id = self._dice.choice(list(self._lanes)[-3:] or ["no such lane"])

        def heard(_):
            self._see_cancel([self._lanes[lane_id]] if lane_id in self._lanes else [])

        self._send(f"cancels {self._lanes.get(lane_id, lane_id)}", m.Cancel(lane_id), heard)

    def _close(self):
        self.closed = True
        self._send("closes", m.Close(), lambda _: self._see_cancel(self._history.prompts))

    def _kill(self):
        self.pulled_the_plug = True

    def _set_mode(self):
        self.mode = self._dice.choice(MODES)
        self._history.note(f"the user sets the mode {self.mode}")

    def _answer_nothing(self):
        self._send("answers what nobody asked", m.Answer("no such request", "allow"))

    def _answer(self, request_id, question):
        def heard(_):
            if question.settled == NEVER:
                question.mode = self.mode
            question.settled = min(question.settled, self._history.note(f"{request_id} is settled"))

        option = self._dice.choice(OPTIONS)
        if question.option is None:
            question.option = option
        self._send(f"answers {request_id} with {option}", m.Answer(request_id, option), heard)

    def _send(self, what, message, then=None):
        self._history.note(f"the user {what}")
        self._root.tell(message, then)

    def _see_cancel(self, conversations):
        moment = self._history.note("the cancel is heard")
        for conversation in conversations:
            if conversation.finished == NEVER:
                conversation.cancel_heard = min(conversation.cancel_heard, moment)

    def _see(self, prompt, event):
        history = self._history
        call = history.cards.get(getattr(event, "call_id", None))
        moment = history.note(f"the user sees {type(event).__name__} of {call or event.lane or prompt}")
        if isinstance(event, events.LaneStarted):
            *_, lane = (lane for lane in history.lanes if lane.name == event.description.partition(" (")[0])
            self._lanes[event.lane], lane.started = lane, moment
        elif call and not isinstance(event, events.CheckFinished | events.ChangeSentBack):
            call.events.append((moment, event))
        prompt.events.append((moment, event))
        if lane := self._lanes.get(event.lane):
            lane.events.append((moment, event))
        match event:
            case events.LaneFinished():
                lane.finished, lane.ending = moment, event
            case events.PermissionRequested():
                self._consider(event, Question(moment))
            case events.PromptFinished(result=result):
                prompt.finished, prompt.ending = moment, result
                if self._prompts_left > 0 and not self.waiting:
                    self._stage.after(self._dice.choice((0, 0.5)), self._prompt)

    def _consider(self, request, question):
        dice, call = self._dice, self._history.cards[request.call.call_id]
        (call.landing or call.work).question = question
        if dice.random() < 0.05:
            self._stage.after(2, self._cancel)
            return
        for _ in range(dice.choice((1, 1, 2))):
            self._stage.after(dice.choice((0, 0, 0.5, 8)), lambda: self._answer(request.request_id, question))
