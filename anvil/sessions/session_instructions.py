"""The instructions that one prompt and its lanes get: from the start, and as they read."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from anvil.catalog.instructions import InstructionFile, InstructionReader, joined
from anvil.engine.prompt_config import CallHooks
from anvil.prompts.news import NearbyInstructions
from anvil.sessions.runtime_services import RuntimeServices
from anvil.workspace.workspace import Workspace


class PromptInstructions:
    """Make it once the workspace has its rules. Whoever made it reports its ``problems``."""

    def __init__(self, runtime: RuntimeServices, workspace: Workspace) -> None:
        self._runtime = runtime
        self._workspace = workspace
        self._by_folder: dict[Path, list[InstructionFile]] = {}
        self.passed_over: Sequence[str] = ()
        self.files, self.problems = runtime.discovery.read_instructions(
            self._read_all, workspace.cwd, self._refusal
        )
        self.text = joined(self.files)

    def hooks(self, others: CallHooks | None, here: Path) -> CallHooks:
        conditional = [file for file in self.files if file.globs]
        return NearbyInstructions(others, str(here), str(self._workspace.cwd), conditional, self._of_folder)

    def _read_all(self, reader: InstructionReader) -> list[InstructionFile]:
        folders = self._runtime.discovery.project_folders(self._workspace.cwd)
        self.passed_over = reader.passed_over
        return [*reader.of_user(), *(file for folder in folders for file in reader.of_folder(folder))]

    def _of_folder(self, folder: Path) -> list[InstructionFile]:
        if folder not in self._by_folder:
            self._by_folder[folder] = self._read_folder(folder)
        return self._by_folder[folder]

    def _read_folder(self, folder: Path) -> list[InstructionFile]:
        if self._runtime.settings.no_project_files:
            return []
        files, problems = self._runtime.discovery.read_instructions(
            lambda reader: reader.of_folder(folder), self._workspace.cwd, self._refusal
        )
        self._runtime.report(problems)
        known = {file.path for file in self.files if not file.globs}
        return [file for file in files if file.path not in known and not self._refusal(file.path)]

    def _refusal(self, path: str) -> str | None:
        if self._workspace.is_private(Path(path)):
            return "it is among Anvil's own files"
        rule = self._workspace.hidden().match(path)
        return rule and f"the rule {rule} covers it"
