"""``anvil chat``: opens the session, and carries its events to the screen's thread."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import anvil
from anvil.cli.chat.conversation import Conversation
from anvil.cli.chat.draft import StoredPrompts
from anvil.cli.chat.screen import Screen
from anvil.cli.chat.sessions import ChatSessions
from anvil.cli.launch import launch
from anvil.cli.terminal import show_diagnostics

MAX_UNSHOWN_EVENTS = 1000
TICK_SECS = 0.1


def run_chat(flags: Mapping[str, Any]) -> int:
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        raise anvil.UsageError('`anvil chat` needs a terminal. Without one, use: anvil -p "PROMPT"')
    runtime, settings = launch(flags)
    with runtime:
        inbox, is_choosing = _Inbox(), flags.get("resume", "") is None
        sessions = inbox.sessions = ChatSessions(runtime, flags, settings, inbox.tell)
        conversation = Conversation(sessions)
        screen = Screen(conversation, StoredPrompts(runtime, sessions.current.cwd))
        conversation.greet()
        first = flags.get("prompt", "")
        if is_choosing:
            first, conversation.opening = "/resume", first.strip()
        code = asyncio.run(_converse(conversation, screen, inbox, first))
        conversation.close()
        for event in inbox.take(None):  # The end of a prompt that was still running.
            conversation.scrollback.show(event)
        if way_back := sessions.leave():
            conversation.scrollback.note(f"To go on: {way_back}")
    with contextlib.suppress(OSError):  # The terminal has hung up.
        sys.stdout.write(conversation.scrollback.take())
    return code


class _Inbox:
    """The session's sink. It pauses the model while the screen is behind."""

    sessions: ChatSessions

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.arrived = asyncio.Event()
        self._events: deque[anvil.Event] = deque()

    def tell(self, event: anvil.Event) -> None:
        if len(self._events) > MAX_UNSHOWN_EVENTS:
            self.sessions.current.pause()
        if isinstance(event, anvil.PromptStarted):
            self.sessions.is_unused = False
        self._events.append(event)
        if self.loop and not self.arrived.is_set():
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self.loop.call_soon_threadsafe(self.arrived.set)

    def take(self, most: int | None) -> list[anvil.Event]:
        self.arrived.clear()
        events = [self._events.popleft() for _ in range(min(len(self._events), most or sys.maxsize))]
        if self._events:
            self.arrived.set()
        else:
            self.sessions.current.unpause()
        return events


async def _converse(conversation: Conversation, screen: Screen, inbox: _Inbox, first: str) -> int:
    loop = inbox.loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        loop.add_signal_handler(number, screen.leave, 128 + number)

    def fail(_: object, context: dict[str, Any]) -> None:
        """Ending the application is what gives the terminal back."""
        if screen.app.is_running and not screen.app.is_done:
            screen.app.exit(exception=context.get("exception") or RuntimeError(context["message"]))

    def diagnose(text: str) -> None:
        conversation.scrollback.note(text, "yellow")
        screen.app.invalidate()

    def start() -> None:
        show_diagnostics(lambda text: loop.call_soon_threadsafe(diagnose, text))
        screen.app.create_background_task(_show_events(conversation, screen, inbox))
        if first:
            loop.call_soon(screen.submit, first)

    loop.set_exception_handler(fail)
    try:
        return await screen.app.run_async(start, set_exception_handler=False)
    except (EOFError, OSError):
        return 128 + signal.SIGHUP
    finally:
        show_diagnostics()


async def _show_events(conversation: Conversation, screen: Screen, inbox: _Inbox) -> None:
    while True:
        for event in inbox.take(200):
            conversation.show(event)
        screen.app.invalidate()
        await asyncio.sleep(0)  # Keys and frames get their turn, however fast the events come.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TICK_SECS if conversation.activity else None):
                await inbox.arrived.wait()
