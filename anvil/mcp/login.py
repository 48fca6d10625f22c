"""Logging in to an MCP server, and out. Only here is a browser opened."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

import anyio
from mcp.client.oauth import (
    AuthContext,
    Challenge,
    InMemoryOAuthStore,
    OAuthError,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from anvil.config.credentials import CredentialFile, ServerLogin
from anvil.config.settings import McpServer
from anvil.core.errors import AnvilError, ConfigError
from anvil.event_loop import EventLoopThread
from anvil.mcp.connection import Connection
from anvil.mcp.context import ServerContext
from anvil.mcp.http import HttpTransport, takes_tokens
from anvil.mcp.oauth import USER, SavedTokens, explain_oauth, user_auth, with_tokens
from anvil.mcp.transport import LoginNeededError, describe, first_cause

ANSWER_SECS = 30
LOGIN_SECS = 600


def log_in(name: str, config: McpServer, environ: Mapping[str, str], file: CredentialFile) -> None:
    """Nothing is saved until the server has accepted the new token."""
    if not takes_tokens(config):
        raise ConfigError(f"MCP server {name!r} has credentials of its own in its url or headers.")
    if config.oauth and (variable := config.oauth.client_secret_env) and not environ.get(variable):
        raise ConfigError(f"MCP server {name!r}: oauth.client_secret_env names {variable}, which is not set.")
    url = config.url or ""
    login = _Login(name, config, environ, file.read().servers.get(url, ServerLogin()))
    try:
        tokens = anyio.run(login.run)
    except Exception as error:
        cause = first_cause(error)
        cause = explain_oauth(cause) if isinstance(cause, OAuthError) else cause
        raise AnvilError(f"The login to {name!r} failed, and nothing was saved: {describe(cause)}") from None
    with file.changing() as saved:
        saved.servers[url] = with_tokens(ServerLogin(name=name), tokens)


def log_out(config: McpServer, environ: Mapping[str, str], file: CredentialFile) -> bool:
    """Revoke the tokens where that is possible, and forget them. Returns whether there were any."""
    url = config.url or ""
    if (login := file.read().servers.get(url)) is None:
        return False

    async def revoke() -> None:
        with contextlib.suppress(OAuthError, AnvilError), anyio.move_on_after(ANSWER_SECS):
            await user_auth(config, environ, SavedTokens(file, url)).delete_tokens()

    anyio.run(revoke)
    with file.changing() as saved:
        saved.servers.pop(url, None)
    return login.tokens is not None


class _Login:
    """One login, which works on a copy of the saved tokens."""

    def __init__(self, name: str, config: McpServer, environ: Mapping[str, str], saved: ServerLogin) -> None:
        self._name = name
        self._config = config
        self._environ = environ
        self._saved = saved

    async def run(self) -> str | None:
        url, store = self._config.url or "", InMemoryOAuthStore()
        key = StoreKey(kind="tokens", context=AuthContext(server_url=url, user_id=USER))
        if self._saved.tokens:
            await store.compare_and_set(key, None, self._saved.tokens, None)
        demanded = self._saved.challenge.get("scope", "").split()
        auth = user_auth(self._config, self._environ, store, authorize_in_browser, demanded)
        params = await self._challenge()
        try:
            await authorize_in_browser(
                auth, Challenge(server_url=url, params=params or self._saved.challenge)
            )
        except OAuthError as error:
            if params is None and not self._saved.challenge and await self._offers_none(auth):
                raise AnvilError("the server answers without one, and offers none.") from error
            raise
        await self._connect(auth, LOGIN_SECS)  # It may ask for more scopes yet.
        return await store.get(key)

    async def _challenge(self) -> dict[str, str] | None:
        """What the server demands of a client that has no token, if anything."""
        try:
            await self._connect(user_auth(self._config, self._environ, InMemoryOAuthStore()), ANSWER_SECS)
        except LoginNeededError as error:
            return error.challenge
        return None

    async def _offers_none(self, auth: UserAuth) -> bool:
        try:
            await auth.discover()
        except OAuthError:
            return True
        return False

    async def _connect(self, auth: UserAuth, seconds: float) -> None:
        context = ServerContext((Path.cwd(),), (), {}, CredentialFile(None), EventLoopThread, {})
        connection = Connection(self._name, HttpTransport(self._config, auth), context)
        with anyio.move_on_after(seconds):
            async with connection.opened():
                await connection.read_listing()
                return
        raise AnvilError(f"the server did not answer in {seconds:g} s.")
