"""The chat without its screen: what a line of input does, and what each event changes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import cast

from rich.text import Text

import anvil
from anvil.cli.attachments import attachment
from anvil.cli.chat.activity import Activity
from anvil.cli.chat.draft import mentioned
from anvil.cli.chat.questions import Questions
from anvil.cli.chat.scrollback import Scrollback
from anvil.cli.terminal import cost, one_line

REPLAYED_PROMPTS = 3
MAX_MENTIONED_BYTES = 256_000

OWN_COMMANDS = (
    anvil.Command("help", "List the keys and the commands"),
    anvil.Command("model", "Show the model, or choose one for the next prompt", "PROVIDER::NAME"),
    anvil.Command("mode", "Show the permission mode, or choose one", "MODE"),
    anvil.Command("exit", "Leave, as Ctrl-D does"),
)
KEYS = (
    ("Enter", "Send the message. While a prompt runs, steer it"),
    ("Alt-Enter, Ctrl-J", "Start a new line, as does a backslash before Enter"),
    ("Up, Down, Ctrl-R", "Recall an earlier prompt"),
    ("Tab", "Complete a /command or an @file, which is then attached"),
    ("n REASON", "Reject a call, and tell the model why"),
    ("Ctrl-C", "Cancel the prompt, or else clear the input"),
    ("Ctrl-D", "Leave"),
)


class Conversation:
    """One session, as the chat runs it. All its methods are for the screen's thread."""

    def __init__(self, session: anvil.Session) -> None:
        self.session = session
        self.scrollback = Scrollback()
        self.questions = Questions(session, self.scrollback)
        self.activity: Activity | None = None  # None while no prompt runs.
        self.wants_to_leave = False
        self.is_empty = True  # Whether the session has had no prompt.
        self._commands: Sequence[anvil.Command] | None = None
        self._context: anvil.UsageUpdated | None = None
        self._found_model = "no model"  # For a session that has yet to choose one.
        self._takes_steering = False
        self._waiting: list[str] = []  # Messages that came too late to steer.

    def commands(self) -> list[anvil.Command]:
        """One of the session's wins a clash."""
        if self._commands is None:
            self._commands = self.session.commands()
        return [*self._commands, *(own for own in OWN_COMMANDS if not self._is_the_sessions(f"/{own.name}"))]

    def greet(self, runtime: anvil.Runtime, earlier: Sequence[anvil.Event]) -> None:
        session, problem = self.session, None
        try:
            self._found_model = session.model or runtime.default_model()
        except anvil.ConfigError as error:
            problem = str(error)
        facts = f"{self._found_model} · {session.permission_mode} mode · {session.cwd}"
        self.scrollback.console.print(Text.assemble(("Anvil ", "bold"), one_line(facts)), soft_wrap=True)
        self.scrollback.console.print(Text("/help lists the keys and commands. Ctrl-D leaves.", "dim"))
        if problem:
            self.scrollback.note(problem, "yellow")
        starts = [number for number, event in enumerate(earlier) if isinstance(event, anvil.PromptStarted)]
        self.is_empty = not starts
        if (more := len(starts) - REPLAYED_PROMPTS) > 0:
            self.scrollback.note(f"`anvil show {session.id}` also has the {more:,} earlier prompts.")
        for event in earlier[starts[-REPLAYED_PROMPTS:][0] :] if starts else ():
            if isinstance(event, anvil.PromptStarted):
                self.scrollback.echo(event.content)
            elif isinstance(event, anvil.PromptUndone):
                self.scrollback.note("The last prompt was undone.")
            elif isinstance(event, anvil.PromptRedone):
                self.scrollback.note("That undo was taken back.")
            else:
                self.scrollback.show(event)
        self.scrollback.end_message()

    def status(self) -> str:
        facts = [
            cost(self.session.usage),
            self.session.permission_mode,
            self.session.model or self._found_model,
        ]
        if context := self._context:
            share = f" ({context.used / context.size:.0%})" if context.size else ""
            facts.insert(0, f"context {context.used:,}{share}")
        return one_line(" · ".join(facts))

    def show(self, event: anvil.Event) -> None:
        self.scrollback.show(event)
        self.questions.show(event)
        if self.activity:
            self.activity.show(event)
        match event:
            case anvil.PromptStarted(lane=None):
                self._takes_steering, self.is_empty = True, False
            case anvil.UsageUpdated(lane=None):
                self._context = event
            case anvil.PromptUndone() | anvil.PromptRedone():
                self._context = None
            case anvil.CommandsUpdated(commands=commands):
                self._commands = commands
            case anvil.PromptFinished():
                self.activity, waiting, self._waiting = None, self._waiting, []
                if waiting:
                    self._prompt(text := "\n\n".join(waiting), text)

    def send(self, text: str, typed: str) -> None:
        """``typed`` has labels for the long pastes. Raises ``AnvilError`` if the message is not taken."""
        own = re.fullmatch(rf"/({'|'.join(own.name for own in OWN_COMMANDS)})(\s.*)?", text, re.I | re.S)
        if self._is_the_sessions(text) and self.activity:
            raise anvil.BusyError("A command must wait for the prompt to end. Ctrl-C cancels that.")
        if own and not self._is_the_sessions(text):
            self._own_command(own[1].lower(), (own[2] or "").strip())
        elif self.activity:
            self.activity.steering.append(typed)
            if not self._steer(text):
                self._waiting.append(text)
        else:
            self._prompt(text, typed)

    def _is_the_sessions(self, text: str) -> bool:
        if not text.startswith("/"):
            return False
        names = (command.name for command in self._commands or self.session.commands())
        return any(re.match(rf"/{re.escape(name)}(\s|$)", text, re.IGNORECASE) for name in names)

    def _steer(self, text: str) -> bool:
        if self._takes_steering and not self._waiting:
            with contextlib.suppress(anvil.UsageError):
                self.session.steer(text)
                return True
        return False

    def _prompt(self, text: str, typed: str) -> None:
        files, problems = [], []
        for name in mentioned(typed, self.session.cwd):
            try:
                files.append(attachment(name, self.session.cwd, MAX_MENTIONED_BYTES))
            except anvil.UsageError as problem:
                problems.append(f"{problem} The model gets only its name.")
        self.session.prompt([text, *files])
        self.activity, self._takes_steering = (
            Activity(self.scrollback.open_calls),
            not self._is_the_sessions(text),
        )
        self.scrollback.echo([typed, *files])
        for each in problems:
            self.scrollback.note(each, "yellow")

    def _own_command(self, name: str, argument: str) -> None:
        session = self.session
        match name:
            case "exit":
                self.wants_to_leave = True
            case "model":
                if argument:
                    session.model = argument
                others = (
                    ""
                    if argument
                    else f" Choices: {', '.join(session.model_choices) or 'see `anvil models`'}."
                )
                self.scrollback.note(f"The model is {session.model or self._found_model}.{others}")
            case "mode":
                if argument:
                    session.permission_mode = cast(anvil.PermissionMode, argument)  # The session checks it.
                self.scrollback.note(f"The permission mode is {session.permission_mode}.")
            case _:
                commands = [(f"/{each.name} {each.hint or ''}", each.description) for each in self.commands()]
                rows = [(f"{one_line(key):<22} ", one_line(what[:200])) for key, what in (*KEYS, *commands)]
                self.scrollback.lines("note", (Text.assemble((key, "cyan"), what) for key, what in rows))
