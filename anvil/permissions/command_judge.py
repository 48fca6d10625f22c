"""Judges one shell command part by part, against rules and approvals."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from anvil.core.results import listed
from anvil.permissions.rules import Approval, RuleSet, runs_its_arguments
from anvil.permissions.shell_parser import Part, Script, Word, parse, program
from anvil.permissions.shell_programs import flattened, is_filter, without_harmless_variables

MAX_FOLDERS = 16

Repository = Literal["top", "inside", "nested", "planted"]


class Disk(Protocol):
    """The few things that judging a command needs to know of the file system."""

    def places(self, folder: str, name: Word) -> list[str]:
        """The absolute paths that a word names in a folder: as written, and where symlinks lead."""

    def is_open(self, path: str, *, write: bool) -> bool:
        """Whether a file tool could use this path with no more than an approval of edits."""

    def repository(self, folder: str) -> Repository:
        """Where Git would find its settings from here.

        ``top``: in this very folder, one of the workspace's. ``inside``: above it, or nowhere. ``nested``: in
        another ``.git``. ``planted``: in ordinary files, which a model may have written.
        """


class JudgedCommand:
    """A command that would run in ``folder``. It is parsed only if some rule or approval could apply."""

    def __init__(self, text: str, folder: str, disk: Disk | None) -> None:
        self._text = text.strip()
        self._folder = folder
        self._disk = disk

    def match(self, rules: RuleSet) -> str | None:
        """A deny or ask rule that covers any part of it, or any file that it plainly reads or writes."""
        if not (rules.commands or rules.reads or rules.edits):
            return None
        found = self._flat
        return (
            (rules.commands.match(" ".join(self._text.split())) if found.parts else None)
            or rules.commands.find(found.parts)
            or (rules.reads.match_any(self._places(found.reads)) if rules.reads else None)
            or (rules.edits.match_any(self._places(found.writes)) if rules.edits else None)
        )

    def may_match(self, rules: RuleSet) -> bool:
        """Whether it may run a command that these rules name, for all that can be told beforehand."""
        return bool(rules.commands) and (self._flat.doubtful or rules.commands.could_find(self._flat.parts))

    def is_approved(
        self, rules: RuleSet, approvals: Sequence[Approval], may_edit: Callable[[str], bool]
    ) -> bool:
        has_any = rules.commands or any(rule.kind in ("command", "prefix") for rule in approvals)
        return bool(has_any) and not self.fault(rules, approvals, may_edit)

    def fault(self, rules: RuleSet, approvals: Sequence[Approval], may_edit: Callable[[str], bool]) -> str:
        """Say why the rules and approvals do not cover it, or return no text if they do."""
        is_exact = any(each.kind == "command" and each.covers(self._text, self._folder) for each in approvals)
        if not is_exact and all(pattern.text != self._text for pattern in rules.commands.patterns):
            if not self._script.simple:
                return "Rules cover only plain commands, with no $variable, loop, here-document or backquote."
            if parts := self._unapproved_parts(rules, approvals):
                return f"No rule allows {listed([f'`{part:.100}`' for part in parts], 3)}."
            if not self._may_redirect(may_edit):
                return "It redirects to or from a file that no rule allows."
        return "It may run in another Git repository." if self._meets_a_strange_repository() else ""

    @functools.cached_property
    def _script(self) -> Script:
        return parse(self._text)

    @functools.cached_property
    def _flat(self) -> Script:
        return flattened(self._script)

    @functools.cached_property
    def _moves(self) -> list[Part]:
        return [call for call in self._flat.parts if program(call[0]) in ("cd", "pushd", "popd")]

    @functools.cached_property
    def _folders(self) -> list[str]:
        """Every folder that some part may run in."""
        folders = [self._folder]
        for move in self._moves:
            folders = list(dict.fromkeys(folders + self._places(move[-1:], folders)))[:MAX_FOLDERS]
        return folders

    def _places(self, names: Sequence[Word], folders: Sequence[str] = ()) -> list[str]:
        """Find the paths that words name in these folders, or else in any that a part may run in."""
        if self._disk is None:
            return []
        pairs = ((name, folder) for name in names for folder in folders or self._folders)
        return [path for name, folder in pairs for path in self._disk.places(folder, name)]

    def _unapproved_parts(self, rules: RuleSet, approvals: Sequence[Approval]) -> list[str]:
        script = self._script
        folder, is_alone = "" if self._moves else self._folder, len(script.parts) == 1 and not script.reads

        def is_covered(part: Part) -> bool:
            text = _text(part)
            # What ``python`` does depends on what it is fed, so its exact approval is for it alone.
            usable = approvals if is_alone or len(part) > 1 or not runs_its_arguments(part[0]) else ()
            is_approved = any(each.covers(text, folder) for each in usable)
            return part[0].known and (is_approved or bool(rules.commands.match(text)))

        is_fed_a_file = any(name.value != "/dev/null" for name in script.reads)  # A filter could print it.
        faults = []
        for index, part in enumerate(script.parts):
            bare, may_filter = without_harmless_variables(part), index > 0 and not is_fed_a_file
            if not (is_covered(part) or is_covered(bare) or (may_filter and is_filter(bare))):
                faults.append(_text(part))
        return faults

    def _may_redirect(self, may_edit: Callable[[str], bool]) -> bool:
        for write, names in (False, self._script.reads), (True, self._script.writes):
            for name in (name for name in names if name.value != "/dev/null"):
                if self._disk is None or self._moves or not _is_literal(name):
                    return False
                for path in self._disk.places(self._folder, name):
                    if not self._disk.is_open(path, write=write) or (write and not may_edit(path)):
                        return False
        return True

    def _meets_a_strange_repository(self) -> bool:
        """Whether Git may run in a repository that is not the workspace's, and so obey its settings."""
        if self._disk is None:
            return False
        gits = [call for call in self._flat.parts if program(call[0]) == "git"]
        found = {self._disk.repository(folder) for folder in self._folders}
        if not gits:
            return "planted" in found
        options = [_own_options(git) for git in gits]
        if any(each.value.startswith(("--git-dir", "--bare")) for own in options for each in own):
            return True
        targets = [[name for flag, name in itertools.pairwise(own) if flag.value == "-C"] for own in options]
        targets.append([move[-1] for move in self._moves])
        aimed = [name for names in targets for name in names]
        if any(len(names) > 1 for names in targets) or not all(map(_is_literal, aimed)):
            return True
        found |= set(map(self._disk.repository, self._places(aimed)))
        # An earlier part could plant one, unless Git finds the real one in the very folder that it runs in.
        programs = [program(part[0]) for part in self._script.parts if part]
        last = max((index for index, name in enumerate(programs) if name == "git"), default=0)
        may_plant = found != {"top"} and any(name not in ("git", "cd") for name in programs[:last])
        return may_plant or bool(found & {"nested", "planted"})


def _text(part: Part) -> str:
    return " ".join(each.text for each in part)


def _is_literal(name: Word) -> bool:
    return name.known and not set(name.text) & set("~*?[") and name.value not in ("-", "cd", "popd")


def _own_options(git: Part) -> Part:
    """Return the words between ``git`` and its subcommand."""
    index = 1
    while index < len(git) and git[index].value.startswith("-"):
        index += 2 if git[index].value in ("-C", "-c", "--work-tree", "--namespace", "--config-env") else 1
    return git[1:index]
