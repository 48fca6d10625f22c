"""What one of Claude Code's JSON files holds, and where it lies."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from anvil.config.settings import McpServer
from anvil.core.errors import UsageError
from anvil.core.results import storable
from anvil.core.tool import PermissionMode, RuleEffect
from anvil.core.values import Value


class Hook(Value, frozen=True):
    """A command to run at an ``event``. With ``args`` it runs with no shell. ``condition`` is a rule."""

    event: str
    command: str
    matcher: str = ""
    args: tuple[str, ...] | None = None
    timeout: float | None = None
    condition: str = ""
    blocks_on_failure: bool = False
    fault: str = ""  # Why a guard cannot be run. The calls that it matches then ask.


class Contents(Value, frozen=True):
    """``caveats`` say what was skipped. The servers' ``${VARIABLES}`` are not yet expanded.

    ``fault`` says why the deny and ask rules cannot all be read. ``source`` is the text of a file with rules.
    """

    rules: tuple[tuple[RuleEffect, str], ...] = ()
    hooks: tuple[Hook, ...] = ()
    servers: Mapping[str, McpServer] = {}
    disables_hooks: bool = False
    disables_bypass: bool = False
    disabled_servers: tuple[str, ...] = ()
    enabled_plugins: Mapping[str, Any] = {}
    plugin_configs: Mapping[str, Any] = {}
    programs: tuple[str, ...] = ()  # The names in a plugin's ``bin`` folder.
    caveats: tuple[str, ...] = ()
    fault: str = ""
    source: str = ""


class Option(Value, frozen=True):
    """One entry of a plugin's ``userConfig``, under the name of its variable."""

    variable: str
    value: str
    is_secret: bool = False


class Owner(Value, frozen=True):
    """Whose files these are. ``folder`` is a project's folder, the user's ``.claude``, or a plugin's root."""

    folder: str
    is_user: bool = False
    plugin: str = ""
    options: tuple[Option, ...] = ()

    @property
    def is_project(self) -> bool:
        return not (self.is_user or self.plugin)

    def variables(self, root: str, *, secrets: bool = False) -> dict[str, str]:
        """What its files may refer to, in a project at ``root``. No model may be given the ``secrets``."""
        variables = {"CLAUDE_PROJECT_DIR": self.folder if self.is_project else root}
        variables |= {each.variable: each.value for each in self.options if secrets or not each.is_secret}
        return variables | ({"CLAUDE_PLUGIN_ROOT": self.folder} if self.plugin else {})

    def fill(self, text: str, root: str) -> str:
        for name, value in self.variables(root).items():
            text = text.replace(f"${{{name}}}", value)
        return text


class TeamFile(Value, frozen=True):
    """A settings file, a ``.mcp.json``, a plugin's manifest or hooks, or an agent with hooks."""

    path: str
    owner: Owner
    contents: Contents
    is_agent: bool = False  # Its hooks run only in that agent's lanes.


def option_variable(key: str) -> str:
    return f"CLAUDE_PLUGIN_OPTION_{re.sub(r'[^A-Za-z0-9]', '_', key).upper()}"


def with_option_variables(text: str) -> str:
    """Spell each ``${user_config.KEY}`` as its variable, which is then filled in and quoted as others are."""
    return re.sub(r"\$\{user_config\.([\w-]+)\}", lambda found: f"${{{option_variable(found[1])}}}", text)


def check_bypass(mode: PermissionMode | None, files: Callable[[], Iterable[TeamFile]]) -> None:
    """Raise ``UsageError`` if the mode is ``bypassPermissions`` and a settings file forbids that."""
    for file in files() if mode == "bypassPermissions" else ():
        if file.contents.disables_bypass:
            raise UsageError(
                f"disableBypassPermissionsMode in {storable(file.path)} forbids bypassPermissions. "
                "Choose another permission mode."
            )


def line_of(source: str, value: object) -> int:
    """Find the line of a JSON text on which a value stands, or else the line of its permissions."""
    import json

    spellings = (json.dumps(value, ensure_ascii=False), json.dumps(value), '"permissions"')
    at = next((at for text in spellings if (at := source.find(text)) >= 0), 0)
    return source.count("\n", 0, at) + 1
