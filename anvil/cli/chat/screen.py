"""The foot of the terminal, which prompt_toolkit redraws, and its keys. All else scrolls as ordinary output.

Only the row that the model is writing stands above the input. A terminal that narrows may wrap the
foot anew, and the rows below the cursor are erased however many they have become.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.history import History, ThreadedHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import Dimension, HSplit, Layout, Window
from prompt_toolkit.layout.containers import ConditionalContainer
from prompt_toolkit.layout.controls import BufferControl, FormattedTextControl, SearchBufferControl
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import BeforeInput

import anvil
from anvil.cli.chat.activity import FAINT
from anvil.cli.chat.conversation import CHOOSING, Conversation
from anvil.cli.chat.draft import Completions, Pastes
from anvil.cli.chat.mentions import as_mentions
from anvil.cli.chat.terminal_io import Display, Keyboard
from anvil.cli.terminal import one_line

FRAME_SECS = 1 / 30
ESCAPE_SECS = 0.05  # An escape character with nothing after it for this long is the Esc key.

_MODE_STYLES = {"acceptEdits": "ansimagenta", "plan": "ansicyan", "bypassPermissions": "ansired"}


class Screen:
    """Draws a conversation and gives it the user's lines. ``app`` returns the exit code."""

    def __init__(self, conversation: Conversation, history: History) -> None:
        self._conversation = conversation
        self._questions = conversation.questions
        self._pastes = Pastes()
        self._hint = ""  # Shown until the next key.
        self._display = Display()
        self._input = Buffer(
            completer=ThreadedCompleter(Completions(conversation)),
            complete_while_typing=True,
            history=ThreadedHistory(history),
            multiline=True,
        )
        self.app = Application[int](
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
        self.app.ttimeoutlen = ESCAPE_SECS
        self.app.key_processor.before_key_press += self._typed
        self.fit()

    def fit(self) -> None:
        size = self._display.get_size()
        self._conversation.scrollback.console.size = (max(size.columns, 4), size.rows)

    def leave(self, code: int) -> None:
        if self.app.is_running and not self.app.is_done:
            self.app.exit(result=code)

    def submit(self, text: str) -> None:
        """Act as if the text had been typed and sent."""
        self._input.insert_text(text)
        self._send()

    # Drawing

    def _layout(self) -> Layout:
        def share(most: float) -> Callable[[], Dimension]:
            return lambda: Dimension(min=1, max=max(int(self._display.get_size().rows * most), 1))

        search = SearchBufferControl(input_processors=[BeforeInput("search: ", FAINT)], ignore_case=True)
        question = BeforeInput(lambda: "Allow? " * self._questions.has_keyboard, "bold")
        entry = BufferControl(self._input, [question], search_buffer_control=search, preview_search=True)
        windows = [
            Window(
                FormattedTextControl(self._above), dont_extend_height=True, height=Dimension(min=0, max=2)
            ),
            Window(
                entry,
                height=share(0.3),
                dont_extend_height=True,
                wrap_lines=True,
                get_line_prefix=self._prefix,
            ),
            ConditionalContainer(Window(search, height=1), has_focus(search.buffer)),
            Window(char="─", height=1, style=FAINT),
            CompletionsMenu(max_height=10),
            Window(FormattedTextControl(self._below), dont_extend_height=True),
        ]
        return Layout(HSplit(windows), entry)

    def _above(self) -> ANSI:
        row = self._conversation.scrollback.unfinished()
        return ANSI(f"{row}\n" if row else " ")

    def _prefix(self, line: int, wrap: int) -> StyleAndTextTuples:
        return [] if self._questions.has_keyboard else [("bold ansicyan", "  " if line or wrap else "> ")]

    def _below(self) -> StyleAndTextTuples:
        activity, most = self._conversation.activity, max(self._display.get_size().rows // 2, 1)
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
        """A fact that does not fit starts a new row."""
        parts: StyleAndTextTuples = []
        used = 0
        for fact in self._conversation.status():
            gap = "" if not used else " · " if used + 3 + len(fact) <= width else "\n"
            used = len(fact) + (used + 3 if gap == " · " else 0)
            parts += [(FAINT, gap), (_MODE_STYLES.get(fact, FAINT), fact)]
        return parts

    def _print(self, _: object) -> None:
        self.fit()
        self._display.begin_frame()
        if text := self._conversation.scrollback.take():
            self.app.renderer.erase()
            self._display.write_raw(text)

    def _drawn(self, _: object) -> None:
        self._display.end_frame()
        if self._questions.is_waiting:
            self._questions.drawn(self._input.text)
            if self._questions.has_keyboard:
                self.app.invalidate()

    # Keys

    def _keys(self) -> KeyBindings:
        keys, editing = KeyBindings(), has_focus(self._input)
        keys.add("enter", filter=editing)(self._enter)
        keys.add("escape", "enter", filter=editing)(lambda _: self._input.insert_text("\n"))
        keys.add("c-j", filter=editing)(lambda _: self._input.insert_text("\n"))
        keys.add("c-c", filter=editing)(self._interrupt)
        # Alt sends an escape character together with its key, so one that comes alone need not wait.
        is_alone = Condition(lambda: not self.app.key_processor.input_queue)
        keys.add("escape", filter=editing, eager=is_alone)(self._escape)
        has_choice = Condition(lambda: bool((menu := self._input.complete_state) and menu.current_completion))
        keys.add("s-tab", filter=editing & ~has_choice)(lambda _: self._conversation.step_mode())
        keys.add(Keys.SIGINT)(self._interrupt)
        keys.add("c-d", filter=editing & Condition(lambda: not self._input.text))(lambda _: self.leave(0))
        keys.add("c-z")(lambda _: self.app.suspend_to_background())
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
            if self._questions.answer(self._pastes.expanded(self._input.text)):
                self._input.reset()
            else:
                self._hint = "That is no answer. To reject and say why, start with n and a space."
        else:
            self._send()
        self.app.invalidate()

    def _send(self) -> None:
        typed = self._input.text
        if not (text := self._pastes.expanded(typed)).strip():
            return
        try:
            following = self._conversation.send(text, typed)
        except anvil.AnvilError as refusal:
            self._hint = one_line(str(refusal))
        else:
            self._input.reset(append_to_history=not following)
            self._input.insert_text(following)
        if self._conversation.wants_to_leave:
            self.leave(0)

    def _escape(self, _: KeyPressEvent) -> None:
        if self._input.text.startswith(CHOOSING):
            self._input.reset()
            self._input.insert_text(self._conversation.opening)
            self._conversation.opening = ""
        elif self._input.complete_state:
            self._input.cancel_completion()
        elif self._conversation.activity:
            self._conversation.cancel()

    def _interrupt(self, _: KeyPressEvent) -> None:
        if self._conversation.activity:
            self._conversation.cancel()
        elif self._input.text:
            self._input.reset()
        else:
            self._hint = "Ctrl-D leaves."
