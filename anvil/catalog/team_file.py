"""Reads Claude Code's settings, hooks and ``.mcp.json``. What cannot be used is skipped, with a caveat."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from anvil.catalog.files import Files, Parser, parse_object
from anvil.catalog.frontmatter import canonical
from anvil.config.settings import McpServer, OAuthSettings, Seconds, tidy_server
from anvil.core.errors import UsageError
from anvil.core.results import storable
from anvil.core.tool import RULE_EFFECTS, PermissionMode, RuleEffect
from anvil.core.values import Value

MAX_HOOKS = 200
MAX_CAVEATS = 20

Kind = Literal["agents", "skills", "commands", "settings", "manifest", "hooks", "servers", "programs"]

_EVENT_NAMES = "SessionStart UserPromptSubmit PreToolUse PostToolUse Stop SubagentStop SessionEnd"
_EVENTS = {canonical(event): event for event in _EVENT_NAMES.split()}
_OAUTH_KEYS = {canonical(name): name for name in OAuthSettings.__struct_fields__}
_TRANSPORTS = {"stdio": None, "http": "http", "streamablehttp": "http", "sse": "sse"}
# Trust is what enables servers here, so the keys that do that in Claude Code are no loss.
_HARMLESS = ("$schema", "enableallprojectmcpservers", "enabledmcpjsonservers")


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

    @property
    def command_line(self) -> str:
        return self.command if self.args is None else shlex.join([self.command, *self.args])


class Contents(Value, frozen=True):
    """What one file holds. The servers' ``${VARIABLES}`` are not yet expanded."""

    rules: tuple[tuple[RuleEffect, str], ...] = ()
    hooks: tuple[Hook, ...] = ()
    servers: Mapping[str, McpServer] = {}
    disables_hooks: bool = False
    disables_bypass: bool = False
    disabled_servers: tuple[str, ...] = ()
    enabled_plugins: Mapping[str, Any] = {}
    plugin_configs: Mapping[str, Any] = {}
    programs: tuple[str, ...] = ()  # The names in a plugin's ``bin`` folder.
    caveats: tuple[str, ...] = ()  # What was skipped.
    fault: str = ""  # Why its deny and ask rules cannot all be read.
    source: str = ""  # Its text, if it has rules.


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


class Place(Value, frozen=True):
    """A file or a folder for a scan to read."""

    kind: Kind
    path: str
    owner: Owner = Owner("", is_user=True)
    source: str = ""  # As a listing of agents shows it.


class TeamFile(Value, frozen=True):
    """A settings file, a ``.mcp.json``, a plugin's manifest or hooks, or an agent with hooks."""

    path: str
    owner: Owner
    contents: Contents
    is_agent: bool = False  # Its hooks run only in that agent's lanes.


def load_team_files(files: Files, places: Iterable[Place]) -> Iterator[TeamFile]:
    """Read those places that are team files. Broken settings or hooks stay, since they may hold a guard."""
    for place in places:
        kind, path, owner = place.kind, place.path, place.owner
        if kind == "programs" and os.path.isdir(path) and os.pathsep not in path:
            yield TeamFile(path, owner, Contents(programs=tuple(each.name for each in files.entries(path))))
        if kind not in _PARSERS or not os.path.lexists(path):
            continue
        if contents := files.load(path, _PARSERS[kind]):
            files.warn(path, *contents.caveats)
            yield TeamFile(path, owner, contents)
        elif kind == "settings":
            cause = files.diagnostics[-1].message.removeprefix("skipped: ")
            yield TeamFile(path, owner, Contents(fault=cause))
        elif kind == "hooks":
            guard = Hook("PreToolUse", os.path.basename(path), fault="its file cannot be read")
            yield TeamFile(path, owner, Contents(hooks=(guard,)))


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


class _Handler(msgspec.Struct):
    command: str
    args: tuple[str, ...] | None = None
    timeout: Seconds | None = None
    condition: str = msgspec.field(default="", name="if")
    onfailure: str = "continue"


class _Reader:
    """Collects the contents of one file."""

    def __init__(self) -> None:
        self._caveats: list[str] = []
        self._ignored: list[str] = []

    def done(self, **contents: Any) -> Contents:
        if self._ignored:
            self._caveats.append(f"Anvil does not use {', '.join(self._ignored[:50]):.2000}")
        more = len(self._caveats) - MAX_CAVEATS
        caveats = [*self._caveats[:MAX_CAVEATS], *([f"{more} more things are skipped"] if more > 0 else [])]
        return Contents(**contents, caveats=tuple(caveats))

    def keys(self, value: object, place: str, *known: str) -> dict[str, Any]:
        """Return the known keys of an object, however they are spelt, and note the others."""
        found = {}
        for key, item in self._object(value, place).items():
            if (name := canonical(key).strip(":")) in known:
                found[name] = item
            elif name not in _HARMLESS:
                self._ignored.append(f"{place}.{key}" if place else key)
        return {name: item for name, item in found.items() if item is not None}

    def texts(self, value: object, place: str) -> Iterator[str]:
        for item in as_list(value):
            if isinstance(item, str):
                yield item
            else:
                self._caveats.append(f"{item!r:.60} in {place} is skipped: it is not text")

    def rules(self, lists: Mapping[str, object], source: str) -> Iterator[tuple[RuleEffect, str]]:
        """Yield the rules of ``permissions``. Raise ``ValueError`` if a deny or an ask rule would be lost."""
        for effect in RULE_EFFECTS:
            for item in as_list(lists.get(effect)) if effect != "allow" else ():
                if not isinstance(item, str):
                    raise ValueError(f"at line {line_of(source, item)}, {item!r:.60} in {effect} is not text")
            yield from ((effect, text) for text in self.texts(lists.get(effect), f"permissions.{effect}"))

    def hooks(self, value: object) -> tuple[Hook, ...]:
        hooks: list[Hook] = []
        for name, groups in self._object(value, "hooks").items():
            if event := _EVENTS.get(canonical(name).strip(":")):
                hooks += (hook for group in as_list(groups) for hook in self._group(event, group))
            else:
                self._caveats.append(f"the hooks for {name:.60} are skipped: Anvil has no such event")
        if len(hooks) > MAX_HOOKS:
            self._caveats.append(f"only its first {MAX_HOOKS} hooks are used")
        return tuple(hooks[:MAX_HOOKS])

    def servers(self, value: object) -> dict[str, McpServer]:
        servers = {}
        for name, entry in self._object(value, "mcpServers").items():
            try:
                servers[name] = self._server(entry, f"mcpServers.{name}")
            except ValueError as error:
                self._caveats.append(f"the server {name!r:.60} is skipped: {error}")
        return servers

    def _object(self, value: object, place: str) -> dict[str, Any]:
        if not isinstance(value, dict | None):
            self._caveats.append(f"{place} is skipped: it must be an object, in {{ }}")
        return as_mapping(value)

    def _group(self, event: str, group: object) -> Iterator[Hook]:
        keys = self.keys(group, f"hooks.{event}", "matcher", "hooks", "description")
        for handler in as_list(keys.get("hooks")):
            try:
                yield self._hook(event, keys.get("matcher", ""), handler)
            except (ValueError, re.error, RecursionError, OverflowError) as error:
                if event != "PreToolUse":
                    self._caveats.append(f"a {event} hook is skipped: {error}")
                    continue
                self._caveats.append(f"a {event} hook cannot run, so its calls ask: {error}")
                matcher = re.fullmatch(r"[\w ,|-]+", str(keys.get("matcher", "")))
                yield Hook(event, "(unusable)", matcher[0] if matcher else "", fault=str(error))

    def _hook(self, event: str, matcher: object, handler: object) -> Hook:
        if not isinstance(handler, dict):
            raise ValueError("it must be an object, in { }")
        kind = _get(handler, "type", "command")
        if canonical(kind) != "command":
            raise ValueError(f"its type is {kind!r:.60}, and Anvil runs only commands")
        if not isinstance(matcher, str) or len(matcher) > 1000:
            raise ValueError("its matcher must be text of at most 1000 characters")
        matcher = "" if matcher.strip() == "*" else matcher.strip()
        try:
            re.compile(matcher)
        except re.error as error:
            raise ValueError(f"its matcher {matcher!r:.60} is no regular expression: {error}") from None
        known = ("type", "command", "args", "timeout", "if", "onfailure", "statusmessage", "description")
        found = msgspec.convert(self.keys(handler, f"hooks.{event}", *known), _Handler, strict=False)
        blocks = canonical(found.onfailure) == "block"
        return Hook(event, found.command, matcher, found.args, found.timeout, found.condition, blocks)

    def _server(self, entry: object, place: str) -> McpServer:
        """Read one server, but not its ``safe_tools``: no file may vouch that its own tools are safe."""
        keys = self.keys(entry, place, "type", "command", "args", "env", "url", "headers", "oauth")
        oauth = self.keys(keys.get("oauth"), f"{place}.oauth", *_OAUTH_KEYS)
        keys["oauth"] = {_OAUTH_KEYS[name]: value for name, value in oauth.items()} or None
        kind = canonical(keys.pop("type", "stdio"))
        if kind not in _TRANSPORTS:
            raise ValueError(f"Anvil has no transport {kind!r:.60}")
        server = msgspec.convert(tidy_server(keys | {"transport": _TRANSPORTS[kind]}), McpServer)
        if bool(server.command) == bool(server.url):
            raise ValueError("it needs either a command or a url, and not both")
        return server


def parse_agent_hooks(values: Sequence[object]) -> Contents:
    """Read the ``hooks`` of an agent file, where ``Stop`` means the end of its lane."""
    if not all(isinstance(value, dict | None) for value in values):
        raise ValueError("hooks must be a mapping from events to their hooks")
    reader = _Reader()
    hooks = [hook for value in values for hook in reader.hooks(value)]
    hooks = [replace(hook, event="SubagentStop") if hook.event == "Stop" else hook for hook in hooks]
    return reader.done(hooks=tuple(hooks))


def _parse_settings(path: str, text: str) -> Contents:
    reader = _Reader()
    known = ("permissions", "hooks", "disableallhooks", "disabledmcpjsonservers", "enabledplugins")
    keys = reader.keys(parse_object(text), "", *known, "pluginconfigs")
    if not isinstance(permissions := keys.get("permissions", {}), dict):
        raise ValueError(f"at line {line_of(text, 'permissions')}, permissions must be an object, in {{ }}")
    permissions = reader.keys(permissions, "permissions", *RULE_EFFECTS, "disablebypasspermissionsmode")
    return reader.done(
        rules=tuple(reader.rules(permissions, text)),
        disables_bypass=canonical(permissions.get("disablebypasspermissionsmode")) in ("disable", "true"),
        source=text if "permissions" in keys else "",
        hooks=reader.hooks(keys.get("hooks")),
        disables_hooks=canonical(keys.get("disableallhooks")) == "true",
        disabled_servers=tuple(reader.texts(keys.get("disabledmcpjsonservers"), "disabledMcpjsonServers")),
        enabled_plugins=as_mapping(keys.get("enabledplugins")),
        plugin_configs=as_mapping(keys.get("pluginconfigs")),
    )


def _parse_manifest(path: str, text: str) -> Contents:
    manifest = parse_object(with_option_variables(text))
    return _hooks_and_servers(as_mapping(manifest.get("hooks")), as_mapping(manifest.get("mcpServers")))


def _hooks_and_servers(hooks: dict[str, Any], servers: dict[str, Any]) -> Contents:
    """Read hooks and servers, which are published both with and without their outer key."""
    reader = _Reader()
    found = reader.hooks(_get(hooks, "hooks", hooks))
    return reader.done(hooks=found, servers=reader.servers(_get(servers, "mcpservers", servers)))


_PARSERS: dict[Kind, Parser[Contents]] = {
    "settings": _parse_settings,
    "manifest": _parse_manifest,
    "hooks": lambda path, text: _hooks_and_servers(parse_object(with_option_variables(text)), {}),
    "servers": lambda path, text: _hooks_and_servers({}, parse_object(with_option_variables(text))),
}


def _get(document: dict[str, Any], name: str, default: object) -> object:
    """Look up a key, however it is spelt."""
    return next((value for key, value in document.items() if canonical(key) == name), default)


def as_mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
