"""A session's place in the store, or the lack of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from actors.records import Record
from anvil.errors import UsageError
from anvil.settings import PermissionMode
from anvil.store.info import Choices

if TYPE_CHECKING:
    from anvil.store.store import Store

NO_STORE = "Sessions are not being stored. Use Runtime(store=True), or leave out --no-store."


class Archive:
    """The journal of one session. Without a store it keeps nothing."""

    def __init__(self, store: Store | None, session: str, choices: Choices) -> None:
        self.session = session
        self.choices = choices
        self._store = store

    def write(
        self, lane: str | None, records: Sequence[Record], then: Callable[[str | None], object] | None = None
    ) -> None:
        if self._store:
            self._store.write(self.session, lane, records, then)
        elif then:
            then(None)

    def read(self, *, lanes: bool) -> list[tuple[str | None, Record]]:
        if self._store is None:
            raise UsageError(NO_STORE)
        return self._store.query(lambda database: database.records(self.session, lanes))

    def choose(self, **changes: object) -> None:
        choices = self.choices = msgspec.structs.replace(self.choices, **changes)
        if self._store:
            self._store.post(lambda database: database.choose(self.session, choices))

    def choose_mode(self, mode: PermissionMode) -> None:
        """Bypassing is not kept: nobody should find a session unguarded by a choice made days ago."""
        self.choose(permission_mode=None if mode == "bypassPermissions" else mode)

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.release(self.session)
