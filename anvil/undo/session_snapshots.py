"""Takes the snapshots of one session. Until a call can change something, it imports and does nothing."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError, explain
from anvil.core.events import Notice
from anvil.core.records import ReviewBegan, SnapshotEnded
from anvil.core.results import storable
from anvil.core.tool import Access, Intent
from anvil.core.values import Value
from anvil.engine.prompt_config import AnswerReviewer, Review
from anvil.file_names import escape
from anvil.store.session_journal import SessionJournal
from anvil.workspace import git
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.undo.baseline import Baselines
    from anvil.undo.watching import PathWatch, TreeWatch


MAX_VANISHED = 200  # The names that a record keeps.


class SessionSnapshots:
    """Implements ``Snapshots``. A snapshot that fails never fails its call."""

    def __init__(
        self, folder: Path, workspace: Workspace, journal: SessionJournal, baselines: Callable[[], Baselines]
    ) -> None:
        self.folder, self.workspace, self.journal = folder, workspace, journal
        self._running: set[str] = set()  # The calls that are being watched.
        self._ended = threading.Condition()
        self._baselines = baselines
        self._shared: Baselines | None = None
        self._too_large: str | None = None  # Why. Finding that out is slow, so it is done once.
        self._told = False  # Of a failure.
        self._edited: set[str] = set()  # The paths that file tools and landings have named.

    def path_of(self, card_id: str) -> Path:
        return self.folder / f"{card_id}.zip"

    @contextlib.contextmanager
    def around(
        self,
        card_id: str,
        access: Access,
        intent: Intent,
        token: CancelToken,
        tell: Callable[[Notice], object] | None,
    ) -> Iterator[Callable[[], None]]:
        watch = None
        try:
            watch = self._watch(access, intent, token)
        except CancelledError:
            raise
        except Exception as error:
            self._fail(card_id, error, tell)
        self._running.add(card_id)
        try:
            yield watch.note_written if watch else lambda: None
        finally:
            try:
                if watch:
                    self._save(card_id, watch)
            except Exception as error:
                self._fail(card_id, error, tell)
            with self._ended:
                self._running.discard(card_id)
                self._ended.notify_all()

    def around_review(self, token: CancelToken) -> contextlib.AbstractContextManager[object]:
        """Watch a check or a Stop hook, which may change anything."""
        return self._outside_a_call(Access.COMMAND, Intent(), token)

    def around_landing(self, paths: Sequence[Path]) -> contextlib.AbstractContextManager[Callable[[], None]]:
        return self._outside_a_call(Access.EDIT, Intent(paths=tuple(map(str, paths))), CancelToken())

    @contextlib.contextmanager
    def _outside_a_call(
        self, access: Access, intent: Intent, token: CancelToken
    ) -> Iterator[Callable[[], None]]:
        """Watch work that has no card. Nobody is told of a failure, since the rest can still be undone."""
        card_id = f"review-{os.urandom(8).hex()}"
        with self.around(card_id, access, intent, token, None) as note_written:
            token.raise_if_cancelled()
            self.journal.write(None, [ReviewBegan(card_id)])
            yield note_written

    def wait_for_calls(self, seconds: float) -> bool:
        """Wait for a call or check that has outlived its cancelled prompt. False if one still runs."""
        with self._ended:
            return self._ended.wait_for(lambda: not self._running, seconds)

    def close(self) -> None:
        if self._shared:
            self._shared.release(self.workspace.cwd, self.journal.session)

    def _watch(self, access: Access, intent: Intent, token: CancelToken) -> PathWatch | TreeWatch:
        from anvil.undo.baseline import TooLargeError
        from anvil.undo.watching import PathWatch, TreeWatch, only_reads

        data = self.folder.parent.parent
        if access is Access.EDIT:
            self._edited.update(intent.paths)
            return PathWatch(self.workspace, intent.paths, data)
        if only_reads(intent.command):
            return PathWatch(self.workspace, (), data)
        if self._too_large:
            raise TooLargeError(self._too_large)
        self._shared, began = self._baselines(), time.monotonic()
        try:
            baseline = self._shared.get(self.workspace.cwd, self.journal.session)
            return TreeWatch(self.workspace, baseline, self._edited, data, token)
        except TooLargeError as error:
            self._too_large = str(error)
            raise
        except ToolError:
            if time.monotonic() - began < git.TIMEOUT_SECS:
                raise
            self._too_large = "The workspace has too many files for Git to list in time."
            raise TooLargeError(self._too_large) from None

    def _save(self, card_id: str, watch: PathWatch | TreeWatch) -> None:
        found = watch.finish()
        if found.changes:
            from anvil.undo.snapshot_files import Snapshot, save

            save(self.path_of(card_id), Snapshot(str(self.workspace.cwd), found.changes), found.read)
        nearest = sorted(found.vanished, key=lambda path: not path.endswith("/.git"))[:MAX_VANISHED]
        ending = SnapshotEnded(card_id, len(found.changes), vanished=tuple(map(escape, nearest)))
        self.journal.write(None, [ending])

    def _fail(self, card_id: str, error: Exception, tell: Callable[[Notice], object] | None) -> None:
        cause = storable(f"{error}." if isinstance(error, OSError) else explain(error))
        self.journal.write(None, [SnapshotEnded(card_id, failure=cause)])
        if tell and not self._told:
            self._told = True
            tell(Notice("warning", f"A call goes on without undo, since no snapshot can be taken. {cause}"))


class WatchedReviewer(Value, frozen=True):
    """Implements ``AnswerReviewer``, by running another inside a snapshot."""

    reviewer: AnswerReviewer
    snapshots: SessionSnapshots

    def review(self, answer: str, token: CancelToken) -> Review:
        with self.snapshots.around_review(token):
            return self.reviewer.review(answer, token)
