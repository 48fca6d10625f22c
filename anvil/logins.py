"""Saves and removes credentials, for ``anvil login`` and ``anvil mcp login``. It opens no session."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from anvil.config.app_dirs import AppDirs
from anvil.config.credentials import CredentialFile
from anvil.config.settings import McpServer, Settings
from anvil.core.errors import UsageError
from anvil.providers.presets import Provider, find_providers, is_http


class Logins:
    """The user's saved keys and MCP tokens. ``trusted`` are the servers of ``.mcp.json`` files."""

    def __init__(self, settings: Settings, trusted: Mapping[str, McpServer] | None = None) -> None:
        self._settings = settings
        self._servers = {**(trusted or {}), **settings.mcp_servers}
        self._environ = dict(os.environ)
        self._file = CredentialFile(AppDirs.find(self._environ).data)

    def providers(self) -> dict[str, Provider]:
        """The providers that take a key, with the keys of the environment alone."""
        own = self._settings.providers
        found = find_providers(own, self._environ)
        return {name: each for name, each in found.items() if each.key_variable or name in own}

    def provider(self, name: str) -> Provider:
        providers, name = self.providers(), name.strip().partition(":")[0]
        if provider := providers.get(name) or providers.get(name.lower()):
            return provider
        # The name is not quoted, since it may be a key that was typed in its place.
        raise UsageError(f"That is no provider that takes a key. They are {', '.join(providers)}.")

    def key_sources(self) -> dict[str, str]:
        """Say where the key of each provider that has one comes from."""
        saved = self._file.read().keys
        return {
            name: f"From {each.key_variable or 'the config'}" if each.key else "Saved by anvil login"
            for name, each in self.providers().items()
            if each.key or each.key_slot in saved
        }

    def save_key(self, provider: Provider, key: str) -> None:
        if not key:
            raise UsageError("No key was given, so nothing was saved.")
        if not re.fullmatch(r"[!-~]+", key):
            raise UsageError(
                "The key holds a space, a line break or a character outside ASCII. Give it alone."
            )
        with self._file.changing() as saved:
            saved.keys[provider.key_slot] = key

    def remove_key(self, provider: Provider) -> bool:
        """Remove the provider's saved key. Returns whether there was one."""
        if provider.key_slot not in self._file.read().keys:
            return False
        with self._file.changing() as saved:
            saved.keys.pop(provider.key_slot, None)
        return True

    def server(self, name: str) -> McpServer:
        """Find a server: one known here, else one for which a session asked for a login, else a URL."""
        remembered = (url for url, login in self._file.read().servers.items() if name and login.name == name)
        url = name if name.startswith(("http://", "https://")) else next(remembered, None)
        at_url = (each for each in self._servers.values() if each.url == url)  # It may have an ``oauth``.
        server = self._servers.get(name) or (next(at_url, McpServer(url=url)) if url else None)
        if server is None:
            known = ", ".join(name for name, each in self._servers.items() if each.url) or "none"
            raise UsageError(
                f"No MCP server is called {name!r:.100}. Those with a url here: {known}. One of .mcp.json "
                "needs `anvil trust`. For an editor's, give its URL, or let a session ask for the login."
            )
        if not server.url:
            raise UsageError(f"MCP server {name!r} is a command, which takes its credentials from its env.")
        if not is_http(server.url):
            raise UsageError(f"MCP server {name!r:.100} has no valid http:// or https:// URL.")
        return server

    def log_in(self, name: str) -> None:
        from anvil.mcp.oauth import log_in

        log_in(name, self.server(name), self._environ, self._file)

    def log_out(self, name: str) -> bool:
        """Remove the login to a server. Returns whether there was one."""
        from anvil.mcp.oauth import log_out

        return log_out(self.server(name), self._environ, self._file)
