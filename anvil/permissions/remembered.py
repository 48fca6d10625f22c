"""A session's permission mode and rules, and the approvals that are remembered between sessions."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from anvil.core.errors import StoreError
from anvil.core.results import storable
from anvil.core.tool import PermissionMode
from anvil.permissions.policy import Policy
from anvil.permissions.rules import NO_RULES, Approval, Rules

if TYPE_CHECKING:
    from anvil.permissions.command_judge import Disk

logger = logging.getLogger("anvil")


class _Saved(msgspec.Struct, frozen=True):
    """The stored form of an approval."""

    workspace: str  # For a person who looks; the name of the folder is what counts.
    rule: Approval


class RememberedApprovals(msgspec.Struct, eq=False, weakref=True):
    """The approvals of one workspace, kept under ``home``, or only in memory without one.

    Each is a file of its own, so processes add and remove them with no lock.
    """

    workspace: Path
    home: Path | None
    keep: Callable[[RememberedApprovals], object]  # Called once this holds an approval that no file does.
    rules: frozenset[Approval] = frozenset()
    _unsaved: frozenset[Approval] = frozenset()

    def refresh(self) -> None:
        """Pick up what other processes have added or forgotten."""
        self.rules = self._unsaved.union(self._saved().values())

    def add(self, rule: Approval) -> None:
        self.rules |= {rule}
        try:
            if self.home:
                self._save(self.home, rule)
                return
        except OSError as error:
            logger.warning("The approval of %s lasts only until Anvil exits: %s", rule, error)
        self._unsaved |= {rule}
        self.keep(self)

    def forget(self, rule: Approval) -> None:
        for path, saved in self._saved().items():
            try:
                if saved == rule:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise StoreError(f"The approval could not be forgotten: {error}") from None
        self._unsaved -= {rule}
        self.rules -= {rule}

    def _save(self, home: Path, rule: Approval) -> None:
        folder = self._folder(home)
        for level in (home.parent, home, folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
        draft = folder / os.urandom(8).hex()
        draft.touch(0o600)
        draft.write_bytes(msgspec.json.encode(_Saved(storable(str(self.workspace)), rule)))
        draft.rename(draft.with_suffix(".json"))

    def _saved(self) -> dict[Path, Approval]:
        if self.home is None or not os.path.isdir(self.home):
            return {}
        found = {}
        for path in self._folder(self.home).glob("*.json"):
            try:
                found[path] = msgspec.json.decode(path.read_bytes(), type=_Saved).rule
            except (OSError, ValueError, msgspec.DecodeError) as error:
                logger.warning("%s: this approval is ignored: %s", path, error)
        return found

    def _folder(self, home: Path) -> Path:
        import hashlib

        return home / hashlib.sha256(os.fsencode(self.workspace)).hexdigest()[:32]


class SessionPermissions(msgspec.Struct, eq=False):
    """Implements ``Permissions``. Any thread may set ``mode``, which then counts for the very next call."""

    mode: PermissionMode
    remembered: RememberedApprovals
    rules: Rules = NO_RULES
    _disk: Disk | None = None
    _of_session: frozenset[Approval] = frozenset()

    @property
    def policy(self) -> Policy:
        return Policy(self.mode, (*self._of_session, *self.remembered.rules), self.rules, self._disk)

    @property
    def answered(self) -> list[Approval]:
        """The approvals that the user can forget, in a stable order."""
        return [*self._of_session, *sorted(self.remembered.rules, key=str)]

    def refresh(self, rules: Rules, disk: Disk) -> None:
        self.rules, self._disk = rules, disk
        self.remembered.refresh()

    def remember(self, rule: Approval) -> None:
        if rule.kind == "edits":
            self._of_session |= {rule}
        else:
            self.remembered.add(rule)

    def forget(self, rule: Approval) -> None:
        self._of_session -= {rule}
        self.remembered.forget(rule)
