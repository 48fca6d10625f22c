"""The package's OAuth client, set up from a server's config and with its tokens in Anvil's own file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import anyio
import msgspec
from mcp.client.oauth import (
    AuthorizationHandler,
    AuthorizationRequiredError,
    Discovery,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthStore,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoredTokens,
    StoreKey,
    UserAuth,
)

from anvil.config.credentials import CredentialFile, ServerLogin
from anvil.config.settings import McpServer, OAuthSettings
from anvil.core.errors import AnvilError
from anvil.mcp.transport import LoginNeededError

USER = "local"
# The package's default path names the issuer. An issuer that the config fixes needs no such guard.
FIXED_REDIRECT = "http://127.0.0.1:0/callback"


class SavedTokens(InMemoryOAuthStore):
    """Keeps one server's tokens in the file of credentials. What a login needs on its way stays in memory."""

    def __init__(self, file: CredentialFile, url: str) -> None:
        super().__init__()
        self._file = file
        self._url = url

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
                saved.servers[self._url] = with_tokens(login, value)
        return login.tokens == expected


class _Steps(OAuthSteps):
    """Adds the scopes that a server once demanded, and takes a configured client that names no issuer."""

    def __init__(self, client_id: str | None, secret: str | None, demanded: Sequence[str]) -> None:
        self._client_id = client_id
        self._secret = secret
        self._demanded = demanded

    async def select_scopes(self, ctx: StepContext, discovery: Discovery, /) -> list[str]:
        tokens, issuer = ctx.tokens, discovery.authorization_server.issuer
        granted = tokens.scopes if tokens and tokens.authorization_server.issuer == issuer else ()
        more = (*granted, *self._demanded) if self._demanded else ()
        return list(dict.fromkeys([*await super().select_scopes(ctx, discovery), *more]))

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> RegisteredClient:
        if self._client_id and not ctx.settings.client:
            issuer = discovery.authorization_server.issuer
            return RegisteredClient(issuer=issuer, client_id=self._client_id, client_secret=self._secret)
        return await super().get_client(ctx, discovery, scopes)


def user_auth(
    config: McpServer,
    environ: Mapping[str, str],
    store: OAuthStore,
    handler: AuthorizationHandler | None = None,
    demanded: Sequence[str] = (),
) -> UserAuth:
    """Without a ``handler``, which only a login has, it sends and refreshes tokens and opens no browser."""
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
            authorization_handler=handler,
            client_metadata_url=oauth.client_metadata_url,
            server_settings={url: settings},
            steps=_Steps(oauth.client_id, secret, demanded),
        )
    except ValueError as error:
        raise AnvilError(f"its oauth is wrong: {error}") from None
    return app.auth(url, user_id=USER)


def with_tokens(login: ServerLogin, value: str | None) -> ServerLogin:
    tokens = StoredTokens.model_validate_json(value).tokens if value else None
    client = tokens and tokens.client
    secrets = (tokens.access_token, tokens.refresh_token, client and client.client_secret) if tokens else ()
    return msgspec.structs.replace(login, tokens=value, secrets=tuple(filter(None, secrets)))


def explain_oauth(error: OAuthError) -> AnvilError:
    if isinstance(error, AuthorizationRequiredError):
        challenge = error.challenge
        if challenge and challenge.insufficient_scope:
            scopes = " ".join(challenge.scopes) or "more"
            return LoginNeededError(f"it needs a login that grants {scopes}", challenge.params)
        return LoginNeededError(
            "it needs a login (HTTP 401 Unauthorized)", challenge.params if challenge else {}
        )
    if isinstance(error, PreRegistrationRequiredError):
        return AnvilError(
            f"{error.issuer} registers no clients by itself. Set oauth.client_id and oauth.issuer."
        )
    detail = error.__cause__ if isinstance(error.__cause__, AnvilError) else error.description
    return AnvilError(f"{error}: {detail}" if detail else str(error))
