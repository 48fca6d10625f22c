"""What ``anvil doctor``, ``anvil trust`` and ``anvil mcp`` ask of a runtime. None of it is public."""

from __future__ import annotations

from collections.abc import Sequence

from anvil.arguments import checked_directory
from anvil.config.settings import McpServer, StrPath
from anvil.doctor.report import examine
from anvil.doctor.team_sections import Finding
from anvil.permissions.trust import Grant
from anvil.runtime import Runtime
from anvil.sessions import team_trust


class Inspector(Runtime):
    """A runtime that also tells what a session in some directory would use, and keeps the user's trust."""

    def examine(self, cwd: StrPath) -> dict[str, list[Finding]]:
        """By section: all that a session here would use, and would ignore."""
        return examine(self._services, checked_directory(cwd))

    def list_grants(self, cwd: StrPath) -> list[Grant]:
        """What Claude Code's files would allow or run in this directory, and whether each is trusted."""
        return team_trust.list_grants(self._services, checked_directory(cwd))

    def trusted_servers(self, cwd: StrPath) -> dict[str, McpServer]:
        """The servers that ``.mcp.json`` files would give a session in this directory."""
        folder = checked_directory(cwd)
        return team_trust.trusted_servers(self._services, folder, self._services.discovery.team_files(folder))

    def trust(self, grants: Sequence[Grant]) -> None:
        """Trust those files from now on, for as long as they hold what was listed."""
        team_trust.trust(self._services, grants)

    def forget_trust(self, cwd: StrPath) -> list[str]:
        """Withdraw the trust in every file that applies in this directory. Returns their paths."""
        return team_trust.forget_trust(self._services, checked_directory(cwd))
