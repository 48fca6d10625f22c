"""Logs in to an MCP server and out, with the package's OAuth client and the tokens in Anvil's own file."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio
import httpx2
import msgspec
from mcp.client.oauth import (
    AuthContext,
    Challenge,
    Discovery,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthStore,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from anvil.config.credentials import CredentialFile, ServerLogin
from anvil.config.settings import McpServer, OAuthSettings
from anvil.core.errors import AnvilError, ConfigError
from anvil.mcp.connection import Connection, explain_oauth
from anvil.mcp.context import LoginNeededError, ServerContext, describe, first_cause
from anvil.mcp.transport import HttpTransport

USER = "local"
# The package's default path names the issuer. An issuer that the config fixes needs no such guard.
FIXED_REDIRECT = "http://127.0.0.1:0/callback"

ANSWER_SECS = 30
LOGIN_SECS = 600


class SavedTokens(InMemoryOAuthStore):
    """Keeps one server's tokens in the file of credentials. What a login needs on its way stays in memory."""

    def __init__(self, file: CredentialFile, url: str) -> None:
        super().__init__()
        self._file, self._url = file, url

    async def get(self, key: StoreKey) -> str | None:
        if key.kind != "tokens":
            return await super().get(key)
        return self._file.read().servers.get(self._url, ServerLogin()).tokens

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        if key.kind != "tokens":
            return await super().compare_and_set(key, expected, value, ttl)
        return await anyio.to_thread.run_sync(self._swap, expected, value)

    def _swap(self, expected: str | None, value: str | None) -> bool:
        with self._file.changing() as saved:
            login = saved.servers.get(self._url, ServerLogin())
            if login.tokens == expected:
                saved.servers[self._url] = _with_tokens(login, value)
        return login.tokens == expected


@dataclasses.dataclass(eq=False)
class _Steps(OAuthSteps):
    """Adds the scopes that a server once demanded, and takes a configured client that names no issuer."""

    client_id: str | None
    secret: str | None = dataclasses.field(repr=False)
    demanded: Sequence[str]

    async def select_scopes(self, ctx: StepContext, discovery: Discovery, /) -> list[str]:
        tokens, issuer = ctx.tokens, discovery.authorization_server.issuer
        granted = tokens.scopes if tokens and tokens.authorization_server.issuer == issuer else ()
        more = (*granted, *self.demanded) if self.demanded else ()
        return list(dict.fromkeys([*await super().select_scopes(ctx, discovery), *more]))

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> RegisteredClient:
        if self.client_id and not ctx.settings.client:
            issuer = discovery.authorization_server.issuer
            return RegisteredClient(issuer=issuer, client_id=self.client_id, client_secret=self.secret)
        return await super().get_client(ctx, discovery, scopes)


def saved_auth(config: McpServer, context: ServerContext) -> UserAuth | None:
    """Return what sends and refreshes a server's saved tokens, if it takes any."""
    store = SavedTokens(context.credentials, config.url or "")
    return _user_auth(config, context.whole_environ, store) if _takes_tokens(config) else None


def _takes_tokens(config: McpServer) -> bool:
    """Tell whether the config has no credentials in a header or in the URL, which a token would replace."""
    url = httpx2.URL(config.url or "")
    if url.scheme not in ("http", "https"):
        raise ConfigError("its url must start with http:// or https://")
    return not (url.userinfo or "authorization" in map(str.lower, config.headers))


def _user_auth(
    config: McpServer, environ: Mapping[str, str], store: OAuthStore, login: ServerLogin | None = None
) -> UserAuth:
    """Make the OAuth client, which sends and refreshes tokens.

    Only one that renews a ``login`` opens a browser. It also asks for the scopes that the server demanded.
    """
    url, oauth = config.url or "", config.oauth or OAuthSettings()
    secret, client = environ.get(oauth.client_secret_env or "", "").strip() or None, None
    if oauth.client_id and oauth.issuer:
        client = RegisteredClient(issuer=oauth.issuer, client_id=oauth.client_id, client_secret=secret)
    try:
        settings = ServerSettings(
            client=client,
            issuer=oauth.issuer,
            redirect_uri=FIXED_REDIRECT if client else None,
            allow_fixed_redirect_uri=bool(client or oauth.client_metadata_url),
        )
        app = OAuthApp(
            "Anvil",
            store=store,
            authorization_handler=authorize_in_browser if login else None,
            client_metadata_url=oauth.client_metadata_url,
            server_settings={url: settings},
            steps=_Steps(oauth.client_id, secret, login.challenge.get("scope", "").split() if login else ()),
        )
    except ValueError as error:
        raise AnvilError(f"its oauth is wrong: {error}") from None
    return app.auth(url, user_id=USER)


def _with_tokens(login: ServerLogin, value: str | None) -> ServerLogin:
    tokens = StoredTokens.model_validate_json(value).tokens if value else None
    client = tokens and tokens.client
    secrets = (tokens.access_token, tokens.refresh_token, client and client.client_secret) if tokens else ()
    return msgspec.structs.replace(login, tokens=value, secrets=tuple(filter(None, secrets)))


def log_in(name: str, config: McpServer, environ: Mapping[str, str], file: CredentialFile) -> None:
    """Log in through the browser. Nothing is saved until the server has accepted the new token."""
    if not _takes_tokens(config):
        raise ConfigError(f"MCP server {name!r} has credentials of its own in its url or headers.")
    if config.oauth and (variable := config.oauth.client_secret_env) and not environ.get(variable):
        raise ConfigError(f"MCP server {name!r}: oauth.client_secret_env names {variable}, which is not set.")
    url = config.url or ""
    login = file.read().servers.get(url, ServerLogin())
    try:
        tokens = anyio.run(_new_tokens, name, config, environ, login)
    except Exception as error:
        cause = first_cause(error)
        cause = explain_oauth(cause) if isinstance(cause, OAuthError) else cause
        raise AnvilError(f"The login to {name!r} failed, and nothing was saved: {describe(cause)}") from None
    with file.changing() as saved:
        saved.servers[url] = _with_tokens(ServerLogin(name=name), tokens)


def log_out(config: McpServer, environ: Mapping[str, str], file: CredentialFile) -> bool:
    """Revoke the tokens where that is possible, and forget them. Returns whether there were any."""
    url = config.url or ""
    if (login := file.read().servers.get(url)) is None:
        return False

    async def revoke() -> None:
        with contextlib.suppress(OAuthError, AnvilError), anyio.move_on_after(ANSWER_SECS):
            await _user_auth(config, environ, SavedTokens(file, url)).delete_tokens()

    anyio.run(revoke)
    with file.changing() as saved:
        saved.servers.pop(url, None)
    return login.tokens is not None


async def _new_tokens(
    name: str, config: McpServer, environ: Mapping[str, str], saved: ServerLogin
) -> str | None:
    """Carry out one login, on a copy of the saved tokens."""

    async def connect(auth: UserAuth, seconds: float) -> None:
        connection = Connection(name, HttpTransport(config, auth), (Path.cwd(),), ())
        with anyio.move_on_after(seconds):
            async with connection.opened():
                await connection.read_listing()
                return
        raise AnvilError(f"the server did not answer in {seconds:g} s.")

    url, store = config.url or "", InMemoryOAuthStore()
    key = StoreKey(kind="tokens", context=AuthContext(server_url=url, user_id=USER))
    if saved.tokens:
        await store.compare_and_set(key, None, saved.tokens, None)
    auth = _user_auth(config, environ, store, saved)
    demand = None
    try:  # Find out what the server demands of a client that has no token.
        await connect(_user_auth(config, environ, InMemoryOAuthStore()), ANSWER_SECS)
    except LoginNeededError as error:
        demand = error.challenge
    try:
        await authorize_in_browser(auth, Challenge(server_url=url, params=demand or saved.challenge))
    except OAuthError as error:
        if demand is None and not saved.challenge:
            try:
                await auth.discover()
            except OAuthError:
                raise AnvilError("the server answers without one, and offers none.") from error
        raise
    await connect(auth, LOGIN_SECS)  # It may ask for more scopes yet.
    return await store.get(key)
