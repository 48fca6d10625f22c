"""The chat without its screen: what a line of input does, and what each event changes."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast, get_args

import anvil
from anvil.cli.chat import mentions
from anvil.cli.chat.activity import Activity, Questions, UserCommand
from anvil.cli.chat.scrollback import Scrollback
from anvil.cli.launch import open_session, whole_id
from anvil.cli.terminal import cost, one_line
from anvil.config.settings import Settings

MAX_OFFERED = 99
MAX_UNSHOWN_EVENTS = 1000
REPLAYED_PROMPTS = 3
CHOOSING = "/resume "  # With this in the input, its completions are the list of sessions.

OWN_COMMANDS = (
    anvil.Command("help", "List the keys and the commands"),
    anvil.Command("clear", "Start a new session"),
    anvil.Command("new", "Start a new session, as /clear does"),
    anvil.Command("resume", "Go on with an earlier session", "ID"),
    anvil.Command("fork", "Go on in a copy of this session"),
    anvil.Command("plan", "Change nothing until you approve a plan", "PROMPT"),
    anvil.Command("model", "Show the model, or choose one for the next prompt", "NAME"),
    anvil.Command("mode", "Show the permission mode, or choose one", "MODE"),
    anvil.Command("exit", "Leave, as Ctrl-D does"),
)
KEYS = (
    ("Enter", "Send the message. While a prompt runs, steer it"),
    ("Alt-Enter, Ctrl-J", "Start a new line, as does a backslash before Enter"),
    ("Up, Down, Ctrl-R", "Recall an earlier prompt"),
    ("Tab", "Complete a /command or an @path"),
    ("Shift-Tab", "Step through the permission modes"),
    ("Esc", "Cancel the prompt"),
    ("Ctrl-C", "Cancel the prompt, or else clear the input"),
    ("Ctrl-D", "Leave"),
    ("@PATH", "Attach a file, a folder or an image. @a.py:10-20 attaches lines"),
    ("!COMMAND", "Run a command. Its output goes with your next prompt"),
    ("n REASON", "Reject a call or a plan, and tell the model why"),
)
_STEPPED: tuple[anvil.PermissionMode, ...] = ("default", "acceptEdits", "plan", "readOnly")
_MUST_WAIT = "A command must wait for the prompt to end. Esc cancels that."


class ChatSessions:
    """The session that the chat is in, its events that are not yet shown, and the moves to another session.

    A move that fails raises ``AnvilError`` and leaves the current session open. One that succeeds returns the
    command that leads back, if there is one.
    """

    def __init__(self, runtime: anvil.Runtime, flags: Mapping[str, Any], settings: Settings) -> None:
        self.runtime = runtime
        self.unshown: deque[anvil.Event] = deque()
        self.on_event: Callable[[], object] = lambda: None  # It is called on the session's thread.
        self._settings = settings
        self._flags = {name: value for name, value in flags.items() if name != "continue"}
        self._options: dict[str, Any] = {"sink": self, "lane_events": True, "lane_text": False}
        self.current = open_session(runtime, flags, settings, **self._options)
        self.is_unused = flags.get("resume") is None and "continue" not in flags  # It is then not kept.
        if not self.is_unused:  # Or --fork is for the session that is still to be chosen.
            self._flags.pop("fork", None)

    def tell(self, event: anvil.Event) -> None:
        """Take an event, as the session's sink. The model is paused while the screen is behind."""
        if len(self.unshown) > MAX_UNSHOWN_EVENTS:
            self.current.pause()
        if isinstance(event, anvil.PromptStarted):
            self.is_unused = False
        self.unshown.append(event)
        self.on_event()

    def take(self, most: int) -> list[anvil.Event]:
        events = [self.unshown.popleft() for _ in range(min(len(self.unshown), most))]
        if not self.unshown:
            self.current.unpause()
        return events

    def others(self) -> list[anvil.SessionInfo]:
        """Return the directory's other sessions that have been prompted, the latest first."""
        found = self.runtime.list_sessions(self.current.cwd, unused=False, limit=MAX_OFFERED)
        return [info for info in found if info.id != self.current.id and info.title]

    def clear(self) -> str:
        return self._move(self.runtime.new_session(self.current.cwd, **self._inherited()), is_unused=True)

    def fork(self) -> str:
        return self._move(self.runtime.fork_session(self.current.id, **self._inherited()), self.is_unused)

    def resume(self, given: str) -> str:
        """Move to a session, given its number in ``others``, the start of its id or a part of its title."""
        others = self.others()
        if given.isdecimal() and len(given) < 3:
            named = others[int(given) - 1 : int(given)]
            if not named:
                raise anvil.UsageError(f"The list has no session {given}.")
        else:
            given = whole_id(self.runtime, given)
            named = [info for info in others if given.casefold() in (info.title or "").casefold()]
        flags = {**self._flags, "resume": named[0].id if len(named) == 1 else given}
        session = open_session(self.runtime, flags, self._settings, **self._options)
        self._flags.pop("fork", None)
        return self._move(session, is_unused=False)

    def leave(self) -> str:
        """Close the current session, and delete it if it is unused."""
        self.current.close()
        if self.is_unused:
            self.runtime.delete_session(self.current.id)
        is_gone = self.is_unused or self._settings.no_store
        return "" if is_gone else f"anvil chat --resume {one_line(self.current.id)}"

    def _inherited(self) -> dict[str, Any]:
        chosen = ("permission_mode", "model", "reasoning_effort")
        return self._options | {name: getattr(self.current, name) for name in chosen}

    def _move(self, session: anvil.Session, is_unused: bool) -> str:
        try:
            return self.leave()
        finally:
            self.current, self.is_unused = session, is_unused


class Chat:
    """The current session, as the chat runs it. ``commands`` and ``arguments`` may be used on any thread."""

    def __init__(self, sessions: ChatSessions) -> None:
        self.sessions = sessions
        self.scrollback = Scrollback()
        self.questions = Questions(self.scrollback)
        self.activity: Activity | None = None  # None while nothing runs.
        self.wants_to_leave = False
        self.opening = ""  # The message from the command line, until there is a session for it.
        self._commands: Sequence[anvil.Command] | None = None
        self._context: anvil.UsageUpdated | None = None
        self._found_model = "no model"  # For a session that has yet to choose one.
        self._takes_steering = False
        self._waiting: list[str] = []  # Messages that came too late to steer.
        self._running: UserCommand | None = None
        self._outputs: list[anvil.Resource] = []  # Of the user's commands, until a prompt has carried them.

    @property
    def session(self) -> anvil.Session:
        return self.sessions.current

    def commands(self) -> list[anvil.Command]:
        """Return the session's commands, and those of the chat's own that they leave a name for."""
        if self._commands is None:
            self._commands = self.session.commands()
        own = [each for each in OWN_COMMANDS if not self._is_session_command(f"/{each.name}")]
        return [*self._commands, *own]

    def arguments(self, command: str) -> Iterator[tuple[str, str]]:
        """Yield what may follow a command, each with its label. It may ask the providers, and so block."""
        match command:
            case "mode":
                yield from ((mode, mode) for mode in get_args(anvil.PermissionMode))
            case "model":
                yield from ((name, name) for name in self.session.model_choices)
                yield from ((name, name) for name in self._served if name not in self.session.model_choices)
            case "resume":
                for number, info in enumerate(self.sessions.others(), 1):
                    when = f"{info.updated_at.astimezone():%b %d %H:%M}"
                    yield info.id, f"{number}. {info.title} · {when} · {info.id:.8}"

    @property
    def _model(self) -> str:
        return self.session.model or self._found_model

    @functools.cached_property
    def _served(self) -> list[str]:
        return [model.id for model in self.sessions.runtime.list_models().models]

    def greet(self) -> None:
        session, problem = self.session, None
        try:
            self._found_model = session.model or self.sessions.runtime.default_model()
        except anvil.ConfigError as error:
            problem = str(error)
        facts = f"Anvil {self._found_model} · {session.permission_mode} mode · {session.cwd}"
        self.scrollback.greet(one_line(facts), "/help lists the keys and commands. Ctrl-D leaves.")
        if problem:
            self.scrollback.note(problem, "yellow")
        self._enter(replays=not self.sessions.is_unused)

    def status(self) -> list[str]:
        facts = [cost(self.session.usage), self.session.permission_mode, self._model]
        if context := self._context:
            share = f" ({context.used / context.size:.0%})" if context.size else ""
            facts.insert(0, f"context {context.used:,}{share}")
        running = self.session.background_commands
        facts += [f"background {number}: {text:.24}" for number, text in list(running.items())[-3:]]
        facts += [f"{len(running) - 3} more"] if len(running) > 3 else []
        return list(map(one_line, facts))

    def show(self, event: anvil.Event) -> None:
        self.scrollback.show(event)
        self.questions.show(event)
        if self.activity:
            self.activity.show(event)
        match event:
            case anvil.PromptStarted(lane=None):
                self._takes_steering, self._outputs = True, []
            case anvil.UsageUpdated(lane=None):
                self._context = event
            case anvil.PromptUndone() | anvil.PromptRedone():
                self._context = None
            case anvil.CommandsUpdated(commands=commands):
                self._commands = commands
            case anvil.CallFinished() if self._running and event.call_id == self._running.call_id:
                self._outputs.append(self._running.for_the_model(event))
                self._running = None
                self._go_on()
            case anvil.PromptFinished():
                self._go_on()

    def send(self, text: str, typed: str) -> str:
        """Take a message, and return the next text of the input. ``typed`` has labels for long pastes.

        Raises ``AnvilError`` if the message is not taken.
        """
        if typed == CHOOSING and not self._is_session_command(typed) and self.sessions.others():
            text = f"{CHOOSING}1"
        text, typed = text.rstrip(), typed.rstrip()
        own = re.fullmatch(rf"/({'|'.join(own.name for own in OWN_COMMANDS)})(\s.*)?", text, re.I | re.S)
        if (self._is_session_command(text) or typed.startswith("!")) and self.activity:
            raise anvil.BusyError(_MUST_WAIT)
        if own and not self._is_session_command(text):
            return self._own_command(own[1].lower(), (own[2] or "").strip())
        if typed.startswith("!"):
            self._run(text[1:].strip())
        elif self.activity:
            self.activity.steering.append(typed)
            if not self._steer(text, typed):
                self._waiting.append(text)
        else:
            self._prompt(text, typed)
        return ""

    def cancel(self) -> None:
        (self._running or self.session).cancel()

    def step_mode(self) -> None:
        mode = self.session.permission_mode
        following = _STEPPED.index(mode) + 1 if mode in _STEPPED else 0
        self.session.permission_mode = _STEPPED[following % len(_STEPPED)]

    def close(self) -> None:
        if self._running:
            self._running.close()
        self.session.close()
        for event in self.sessions.take(sys.maxsize):  # The end of a prompt that was still running.
            self.scrollback.show(event)
        if way_back := self.sessions.leave():
            self.scrollback.note(f"To go on: {way_back}")

    def _go_on(self) -> None:
        self.activity, waiting, self._waiting = None, self._waiting, []
        if waiting:
            text = "\n\n".join(waiting)
            self._prompt(text, typed=text)

    def _is_session_command(self, text: str) -> bool:
        if not text.startswith("/"):
            return False
        names = (command.name for command in self._commands or self.session.commands())
        return any(re.match(rf"/{re.escape(name)}(\s|$)", text, re.IGNORECASE) for name in names)

    def _steer(self, text: str, typed: str) -> bool:
        if self._takes_steering and not self._waiting:
            with contextlib.suppress(anvil.UsageError):
                self.session.steer(text)
                if any(mentions.attach(typed, self.session.cwd)):
                    self.scrollback.note("A message that steers attaches nothing, only names.", "yellow")
                return True
        return False

    def _prompt(self, text: str, typed: str) -> None:
        files, problems = mentions.attach(typed, self.session.cwd)
        self.session.prompt([text, *files, *self._outputs])
        self.activity = Activity(self.scrollback.open_calls)
        self._takes_steering = not self._is_session_command(text)
        self.scrollback.echo([typed, *files, *(self._outputs if self._takes_steering else ())])
        for each in problems:
            self.scrollback.note(each, "yellow")

    def _run(self, command: str) -> None:
        if not command:
            raise anvil.UsageError("Put a command after the !, as in: !git status")
        self._running = UserCommand(command, self.session.cwd, self.sessions.runtime, self.sessions.tell)
        self.activity, self._takes_steering = Activity(self.scrollback.open_calls), False

    def _enter(self, *, replays: bool) -> None:
        """Begin to show the current session."""
        earlier = self.sessions.runtime.read_session(self.session.id).events if replays else ()
        self.scrollback.begin(self.session, earlier, REPLAYED_PROMPTS)
        self._commands = self._context = None

    def _own_command(self, name: str, argument: str) -> str:
        session = self.session
        match name:
            case "exit":
                self.wants_to_leave = True
            case "clear" | "new" | "fork" | "resume":
                return self._move(name, argument)
            case "model":
                if argument:
                    session.model = argument
                choices = f" Choices: {', '.join(session.model_choices) or 'see `anvil models`'}."
                self.scrollback.note(f"The model is {self._model}.{'' if argument else choices}")
            case "plan":
                self._own_command("mode", "plan")
                return self.send(argument, argument) if argument else ""
            case "mode":
                if argument:
                    session.permission_mode = cast(anvil.PermissionMode, argument)  # The session checks it.
                self.scrollback.note(f"The permission mode is {session.permission_mode}.")
            case _:
                commands = [(f"/{each.name} {each.hint or ''}", each.description) for each in self.commands()]
                for term, meaning in (*KEYS, *commands):
                    self.scrollback.define(one_line(term), one_line(meaning[:200]))
        return ""

    def _move(self, name: str, argument: str) -> str:
        sessions = self.sessions
        if self.activity:
            raise anvil.BusyError(_MUST_WAIT)
        if name == "resume" and not argument:
            if not sessions.others():
                raise anvil.UsageError("No other session of this directory is stored.")
            return CHOOSING
        if name == "resume":
            back, news = sessions.resume(argument), f"Resumed: {self.session.title or self.session.id}"
        elif argument:
            raise anvil.UsageError(f"/{name} takes no arguments.")
        elif name == "fork":
            back, news = sessions.fork(), "This is now a copy of the session. Both share the same files."
        else:
            back, news = sessions.clear(), "This is a new session."
        self._outputs = self._outputs if name == "fork" else []
        self.scrollback.heading(one_line(news))
        if back:
            self.scrollback.note(f"To go back: {back}")
        self._enter(replays=name == "resume")
        opening, self.opening = self.opening, ""
        return self.send(opening, opening) if opening else ""
