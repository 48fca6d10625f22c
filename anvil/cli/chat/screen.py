"""``anvil chat`` on its terminal: the foot that prompt_toolkit redraws, and its keys.

All else scrolls as ordinary output, and only the row that the model is writing stands above the input. A
terminal that narrows may wrap the foot anew, and the rows below the cursor are erased however many they are.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.data_structures import Size
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.history import ThreadedHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import Dimension, HSplit, Layout, Window
from prompt_toolkit.layout.containers import ConditionalContainer
from prompt_toolkit.layout.controls import BufferControl, FormattedTextControl, SearchBufferControl
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output

import anvil
from anvil.cli.chat.activity import FAINT
from anvil.cli.chat.chat import CHOOSING, Chat, ChatSessions
from anvil.cli.chat.draft import Completions, Keyboard, Pastes, StoredPrompts
from anvil.cli.chat.mentions import as_mentions
from anvil.cli.launch import launch
from anvil.cli.terminal import one_line, show_diagnostics

FRAME_SECS = 1 / 30
TICK_SECS = 0.1
ESCAPE_SECS = 0.05  # An escape character with nothing after it for this long is the Esc key.

_MODE_STYLES = {"acceptEdits": "ansimagenta", "plan": "ansicyan", "bypassPermissions": "ansired"}


def run_chat(flags: Mapping[str, Any]) -> int:
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        raise anvil.UsageError('`anvil chat` needs a terminal. Without one, use: anvil -p "PROMPT"')
    runtime, settings = launch(flags)
    with runtime:
        chat = Chat(ChatSessions(runtime, flags, settings))
        screen = Screen(chat)
        chat.greet()
        first = flags.get("prompt", "")
        if flags.get("resume", "") is None:  # The user is to choose a session.
            first, chat.opening = "/resume", first.strip()
        code = asyncio.run(screen.run(first))
        chat.close()
    with contextlib.suppress(OSError):  # The terminal has hung up.
        sys.stdout.write(chat.scrollback.take())
    return code


class Screen:
    """Draws the chat and gives it the user's lines."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._questions = chat.questions
        self._pastes = Pastes()
        self._hint = ""  # Shown until the next key.
        self._display = _Display()
        self._input = Buffer(
            completer=ThreadedCompleter(Completions(chat)),
            complete_while_typing=True,
            history=ThreadedHistory(StoredPrompts(chat.sessions.runtime, chat.session.cwd)),
            multiline=True,
        )
        self._app = Application[int](
            self._layout(),
            key_bindings=self._keys(),
            input=Keyboard(),
            output=self._display,
            erase_when_done=True,
            min_redraw_interval=FRAME_SECS,
            include_default_pygments_style=False,
            before_render=self._print,
            after_render=self._drawn,
        )
        self._app.ttimeoutlen = ESCAPE_SECS
        self._app.key_processor.before_key_press += self._typed
        self._fit()

    async def run(self, first: str) -> int:
        """Converse until the user leaves, as if ``first`` had been typed and sent. Returns the exit code."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            loop.add_signal_handler(number, self._leave, 128 + number)

        def start() -> None:
            show_diagnostics(lambda text: loop.call_soon_threadsafe(self._diagnose, text))
            self._app.create_background_task(self._show_events(loop))
            if first:
                loop.call_soon(self._input.insert_text, first)
                loop.call_soon(self._send)

        loop.set_exception_handler(self._fail)
        try:
            return await self._app.run_async(start, set_exception_handler=False)
        except (EOFError, OSError):
            return 128 + signal.SIGHUP
        finally:
            show_diagnostics()

    def _leave(self, code: int) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit(result=code)

    def _fail(self, _: object, context: dict[str, Any]) -> None:
        """End the application with the loop's error, since that is what gives the terminal back."""
        if self._app.is_running and not self._app.is_done:
            self._app.exit(exception=context.get("exception") or RuntimeError(context["message"]))

    def _diagnose(self, text: str) -> None:
        self._chat.scrollback.note(text, "yellow")
        self._app.invalidate()

    async def _show_events(self, loop: asyncio.AbstractEventLoop) -> None:
        sessions, arrived = self._chat.sessions, asyncio.Event()

        def wake() -> None:
            if not arrived.is_set():
                with contextlib.suppress(RuntimeError):  # The loop has ended.
                    loop.call_soon_threadsafe(arrived.set)

        sessions.on_event = wake
        while True:
            arrived.clear()
            for event in sessions.take(200):
                self._chat.show(event)
            self._app.invalidate()
            await asyncio.sleep(0)  # Keys and frames are served, however fast the events come.
            if not sessions.unshown:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TICK_SECS if self._chat.activity else None):
                        await arrived.wait()

    # Drawing

    def _fit(self) -> None:
        size = self._display.get_size()
        self._chat.scrollback.console.size = (max(size.columns, 4), size.rows)

    def _layout(self) -> Layout:
        def height() -> Dimension:
            return Dimension(min=1, max=max(int(self._display.get_size().rows * 0.3), 1))

        search = SearchBufferControl(input_processors=[BeforeInput("search: ", FAINT)], ignore_case=True)
        question = BeforeInput(lambda: "Allow? " if self._questions.has_keyboard else "", "bold")
        entry = BufferControl(self._input, [question], search_buffer_control=search, preview_search=True)
        tight = functools.partial(Window, dont_extend_height=True)
        windows = [
            tight(FormattedTextControl(self._above), height=Dimension(min=0, max=2)),
            tight(entry, height=height, wrap_lines=True, get_line_prefix=self._prefix),
            ConditionalContainer(Window(search, height=1), has_focus(search.buffer)),
            Window(char="─", height=1, style=FAINT),
            CompletionsMenu(max_height=10),
            tight(FormattedTextControl(self._below)),
        ]
        return Layout(HSplit(windows), entry)

    def _above(self) -> ANSI:
        row = self._chat.scrollback.unfinished()
        return ANSI(f"{row}\n" if row else " ")

    def _prefix(self, line: int, wrap: int) -> StyleAndTextTuples:
        return [] if self._questions.has_keyboard else [("bold ansicyan", "  " if line or wrap else "> ")]

    def _below(self) -> StyleAndTextTuples:
        activity, most = self._chat.activity, max(self._display.get_size().rows // 2, 1)
        rows = list(itertools.islice(activity.rows(self._questions.call_id), most)) if activity else []
        words = [("", choice) for choice in self._questions.choices]
        if self._questions.is_waiting and self._input.text:
            words.append(("bold ansiyellow", "A question waits. Send or clear this message, then answer it."))
        if self._input.text == CHOOSING:
            words.append(("", "Choose with Up, Down and Enter, or type a number or a few words."))
        if self._hint:
            words.insert(0, ("ansiyellow", self._hint))
        width = max(self._display.get_size().columns - 1, 1)
        rows[:0] = [(style, row) for style, text in words for row in textwrap.wrap(text, width)[:most]]
        return [*((style, f"{text}\n") for style, text in rows), *self._status(width)]

    def _status(self, width: int) -> StyleAndTextTuples:
        """Return the status line. A fact that does not fit starts a new row."""
        parts: StyleAndTextTuples = []
        used = 0
        for fact in self._chat.status():
            gap = " · " if used else ""
            used += len(gap + fact)
            if gap and used > width:
                gap, used = "\n", len(fact)
            parts += [(FAINT, gap), (_MODE_STYLES.get(fact, FAINT), fact)]
        return parts

    def _print(self, _: object) -> None:
        self._fit()
        self._display.in_frame = True
        if text := self._chat.scrollback.take():
            self._app.renderer.erase()
            self._display.write_raw(text)

    def _drawn(self, _: object) -> None:
        self._display.in_frame = False
        self._display.flush()
        if self._questions.is_waiting:
            self._questions.drawn(self._input.text)
            if self._questions.has_keyboard:
                self._app.invalidate()

    # Keys

    def _keys(self) -> KeyBindings:
        keys, editing = KeyBindings(), has_focus(self._input)
        keys.add("enter", filter=editing)(self._enter)
        keys.add("escape", "enter", filter=editing)(lambda _: self._input.insert_text("\n"))
        keys.add("c-j", filter=editing)(lambda _: self._input.insert_text("\n"))
        keys.add("c-c", filter=editing)(self._interrupt)
        # Alt sends an escape character together with its key, so one that comes alone need not wait.
        is_alone = Condition(lambda: not self._app.key_processor.input_queue)
        keys.add("escape", filter=editing, eager=is_alone)(self._escape)
        has_choice = Condition(lambda: bool((menu := self._input.complete_state) and menu.current_completion))
        keys.add("s-tab", filter=editing & ~has_choice)(lambda _: self._chat.step_mode())
        keys.add(Keys.SIGINT)(self._interrupt)
        keys.add("c-d", filter=editing & Condition(lambda: not self._input.text))(lambda _: self._leave(0))
        keys.add("c-z")(lambda _: self._app.suspend_to_background())
        keys.add(Keys.BracketedPaste)(self._paste)
        return keys

    def _paste(self, key: KeyPressEvent) -> None:
        text, before = self._pastes.take(key.data), key.current_buffer.document.text_before_cursor
        if not (before.startswith(("!", "/")) or before[-1:].strip() or self._questions.has_keyboard):
            text = as_mentions(text)
        key.current_buffer.insert_text(text)

    def _typed(self, _: object) -> None:
        self._hint = ""
        self._questions.typed()

    def _enter(self, _: KeyPressEvent) -> None:
        if self._input.document.char_before_cursor == "\\" and self._input.cursor_position:
            self._input.delete_before_cursor()
            self._input.insert_text("\n")
        elif self._questions.has_keyboard:
            if self._questions.answer(self._chat.session, self._pastes.expanded(self._input.text)):
                self._input.reset()
            else:
                self._hint = "That is no answer. To reject and say why, start with n and a space."
        else:
            self._send()
        self._app.invalidate()

    def _send(self) -> None:
        typed = self._input.text
        if not (text := self._pastes.expanded(typed)).strip():
            return
        try:
            following = self._chat.send(text, typed)
        except anvil.AnvilError as refusal:
            self._hint = one_line(str(refusal))
        else:
            self._input.reset(append_to_history=not following)
            self._input.insert_text(following)
        if self._chat.wants_to_leave:
            self._leave(0)

    def _escape(self, _: KeyPressEvent) -> None:
        if self._input.text.startswith(CHOOSING):
            self._input.reset()
            self._input.insert_text(self._chat.opening)
            self._chat.opening = ""
        elif self._input.complete_state:
            self._input.cancel_completion()
        elif self._chat.activity:
            self._chat.cancel()

    def _interrupt(self, _: KeyPressEvent) -> None:
        if self._chat.activity:
            self._chat.cancel()
        elif self._input.text:
            self._input.reset()
        else:
            self._hint = "Ctrl-D leaves."


class _Display(Vt100_Output):
    """Writes each frame at once, so that erasing the input, printing and drawing it again do not flicker."""

    def __init__(self) -> None:
        depth = ColorDepth.MONOCHROME if os.environ.get("NO_COLOR") else ColorDepth.ANSI_COLORS_ONLY
        term = os.environ.get("TERM")
        super().__init__(sys.stdout, _size, term, depth, enable_bell=False, enable_cpr=False)
        self.in_frame = False

    def flush(self) -> None:
        if not self.in_frame:
            super().flush()


def _size() -> Size:
    columns, rows = os.get_terminal_size(sys.stdout.fileno())
    return Size(rows or 24, columns or 80)
