"""Where Anvil keeps its own files. Finding a place creates nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from anvil.core.errors import ConfigError


class AppDirs(msgspec.Struct, frozen=True):
    """The three folders that are Anvil's own."""

    config: Path  # config.yaml
    data: Path  # Stored sessions, remembered approvals, and the changes of worktree lanes.
    cache: Path  # What can be made again: the starter model, Bifrost's index, worktrees.

    @classmethod
    def find(cls, environ: Mapping[str, str]) -> AppDirs:
        try:
            if home := environ.get("ANVIL_HOME"):
                root = Path(home).expanduser().absolute()
                return cls(root, root, root / "cache")
            import platformdirs

            found = platformdirs.PlatformDirs("anvil", appauthor=False)
            return cls(found.user_config_path, found.user_data_path, found.user_cache_path)
        except RuntimeError:
            raise ConfigError("There is no home folder. Set HOME, or ANVIL_HOME to a full path.") from None

    @property
    def config_file(self) -> Path:
        return self.config / "config.yaml"

    @property
    def database(self) -> Path:
        return self.data / "sessions.db"

    @property
    def approvals(self) -> Path:
        return self.data / "approvals"

    @property
    def trust(self) -> Path:
        return self.data / "trust"

    @property
    def worktrees(self) -> Path:
        return self.cache / "worktrees"

    @property
    def private(self) -> tuple[Path, ...]:
        """What no file tool may reach."""
        return self.config, self.data, self.cache, self.config_file  # The last may be a link to elsewhere.

    def outputs(self, session_id: str) -> Path:
        return self.cache / "outputs" / file_name_of(session_id)

    def plugin_data(self, plugin: str) -> Path:
        return self.data / "plugins" / file_name_of(plugin)

    def snapshots(self, session_id: str) -> Path:
        return self.data / "snapshots" / file_name_of(session_id)

    def changes(self, session_id: str) -> Path:
        return self.data / "changes" / file_name_of(session_id)

    @property
    def landings(self) -> Path:
        """Holds a note on each landing that is under way, or that a kill cut short."""
        return self.data / "landings"

    def patches(self, session_id: str) -> Path:
        return self.data / "patches" / file_name_of(session_id)


def home_folder() -> Path | None:
    """The user's home folder, or None if there is none, as in some containers."""
    try:
        return Path.home()
    except RuntimeError:
        return None


def file_name_of(session_id: str) -> str:
    """A file's name for an id. An id can be any text, so it is hashed unless it has Anvil's own form."""
    if re.fullmatch(r"[0-9a-f-]{36}", session_id):
        return session_id
    import hashlib

    return hashlib.sha256(session_id.encode()).hexdigest()


def git_root(directory: Path) -> Path | None:
    """The nearest directory at or above this one that holds ``.git``."""
    return next((folder for folder in (directory, *directory.parents) if (folder / ".git").exists()), None)
