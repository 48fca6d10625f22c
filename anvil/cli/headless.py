"""``anvil -p``: one prompt, with the answer on stdout and progress on stderr."""

from __future__ import annotations

import contextlib
import queue
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anvil
from anvil.acp.updates import Lanes, Translator
from anvil.cli import exits
from anvil.cli.inputs import read_prompt, read_schema
from anvil.cli.launch import launch, open_session
from anvil.cli.progress import Progress
from anvil.cli.result_json import error_of, kept_changes, result_json
from anvil.cli.terminal import complain, inert, json_line
from anvil.config.settings import Settings

MAX_UNSHOWN_EVENTS = 1000


def run_prompt(flags: Mapping[str, Any]) -> int:
    runtime, settings = launch(flags)
    with runtime:
        run = _Run(settings)
        content = read_prompt(flags["prompt"], flags.get("attach", ()))
        schema = read_schema(settings.response_schema) if settings.response_schema else None
        try:
            streams = settings.output_format == "stream-json"
            run.session = open_session(runtime, flags, settings, sink=run, lane_text=False, live_text=streams)
        except (anvil.StoreError, anvil.BusyError, anvil.UnknownSessionError) as problem:
            _report(anvil.Result("", "error"), str(problem), flags.get("resume"), settings.output_format)
            raise
        name = Path(settings.response_schema).stem if settings.response_schema else "response"
        exits.on_first_stop_signal(run.on_signal)
        run.session.prompt(content, response_schema=schema, schema_name=name)
        result = run.watch()
    error = run.undo_refusal or error_of(result, run.cancelled_because)
    _report(result, error, run.session.id, settings.output_format)
    if run.dropped_output:
        error = f"{run.cancelled_because} Output that nobody read was dropped."
    if error:
        complain(error)
    for line in kept_changes(result):
        complain(line)
    return 130 if run.interrupted else 1 if error else 0


class _Run:
    """The session's sink. The main thread shows its events, answers its questions and cancels it."""

    session: anvil.Session

    def __init__(self, settings: Settings) -> None:
        self.interrupted = False
        self.undo_refusal: str | None = None
        self.dropped_output = False
        self.cancelled_because: str | None = None
        self._settings = settings
        self._events: queue.SimpleQueue[anvil.Event] = queue.SimpleQueue()

    def tell(self, event: anvil.Event) -> None:
        if self._events.qsize() > MAX_UNSHOWN_EVENTS:
            self.session.pause()
        self._events.put(event)

    def watch(self) -> anvil.Result:
        if self.cancelled_because:  # The signal may have come just before there was a prompt to cancel.
            self.session.cancel()
        elif seconds := self._settings.timeout_secs:
            exits.after(seconds, lambda: self._cancel(f"The prompt timed out after {seconds:g} s."))
        progress = self._progress()
        translator = Translator(Lanes.ON_CARD if self._settings.lane_controls else Lanes.HIDDEN)
        try:
            while not isinstance(event := self._next_event(progress), anvil.PromptFinished):
                progress.show(event)
                if isinstance(event, anvil.UndoRefused):
                    self.undo_refusal = event.reason.partition(".")[0] + "."
                if self._settings.output_format == "stream-json":
                    for update in translator.updates(event):
                        _print(json_line(update))
                if isinstance(event, anvil.PermissionRequested):
                    self.session.answer(event.request_id, *progress.ask(event))
            return event.result
        finally:
            progress.close()

    def _next_event(self, progress: Progress) -> anvil.Event:
        while True:
            progress.refresh()
            if self._events.empty():
                self.session.unpause()
            with contextlib.suppress(queue.Empty):
                return self._events.get(timeout=progress.tick_secs)

    def _progress(self) -> Progress:
        if not sys.stderr.isatty() or (self._settings.output_format == "stream-json" and sys.stdout.isatty()):
            return Progress()
        from anvil.cli.live import LiveProgress

        return LiveProgress(lambda: self.cancelled_because is not None)

    def on_signal(self, number: int) -> None:
        self.interrupted = number == signal.SIGINT
        self._cancel(f"The prompt was cancelled by {signal.Signals(number).name}.")

    def _cancel(self, because: str) -> None:
        self.cancelled_because = because
        self.session.cancel()
        exits.after(exits.PATIENCE_SECS, self._stop_waiting_for_readers)

    def _stop_waiting_for_readers(self) -> None:
        self.dropped_output |= exits.drop_unread_output()
        exits.after(exits.PATIENCE_SECS, self._stop_waiting_for_readers)


def _report(result: anvil.Result, error: str | None, session_id: str | None, output_format: str) -> None:
    output = result.structured_output
    if output_format != "text":
        _print(json_line(result_json(result, session_id, error)))
    elif output and output.status == "success":
        _print(json_line(output.validated_output))
    elif result.text:
        _print(result.text.removesuffix("\n"))


def _print(text: str) -> None:
    sys.stdout.buffer.write((inert(text) if sys.stdout.isatty() else text).encode() + b"\n")
    sys.stdout.buffer.flush()
