"""From a server's settings to the SDK's object that puts a token on each request."""

import asyncio
import hashlib
from functools import partial

from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthStore,
    RegisteredClient,
    ServerSettings,
    UserAuth,
)

from proxy.config.oauth import OAuthSettings
from proxy.mcp.oauth import grants
from proxy.mcp.oauth.logins import Logins
from proxy.mcp.tools import CLIENT_NAME, Server

_REGISTERED_REDIRECT = "http://127.0.0.1:8765/callback"
_GRANTED = InMemoryOAuthStore()
"""Tokens that can be had again at any time, and so need no file."""


async def authorization(server: Server, issuer: str | None = None) -> UserAuth:
    """`issuer` stands in where the settings have none."""
    settings, url = server.settings.oauth, str(server.settings.url)
    assert settings and not server.allowlist
    store: OAuthStore = _GRANTED
    handler, account = None, server.label
    if settings.needs_login:
        store = logins = await Logins.open(settings.token_file)
        handler = partial(_ask_for_login, logins)
    else:  # New credentials must not inherit the token or the failures of the old.
        account = hashlib.sha256(settings.model_dump_json().encode()).hexdigest()
    try:
        app = OAuthApp(
            CLIENT_NAME,
            store=store,
            authorization_handler=handler,
            client_metadata_url=settings.client_metadata_url,
            server_settings={url: await asyncio.to_thread(_translate, settings, issuer)},
            http_client_factory=grants.http_client,
        )
        return app.auth(url, user_id="operator", account=account)
    except ValueError as error:
        raise OAuthError(f"the oauth table is invalid: {error}") from None


def _translate(settings: OAuthSettings, issuer: str | None) -> ServerSettings:
    client, issuer = None, settings.issuer or issuer
    if settings.client_id and issuer:
        client = RegisteredClient(
            issuer=issuer,
            client_id=settings.client_id,
            client_secret=settings.client_secret,
            assertion_provider=grants.signer(settings),
        )
    redirect_uri = settings.redirect_uri
    if settings.client_id or settings.client_metadata_url:
        redirect_uri = redirect_uri or _REGISTERED_REDIRECT
    return ServerSettings(
        client=client,
        issuer=issuer,
        grant=grants.grant(settings),
        scopes=settings.scopes if settings.needs_login else settings.scopes or (),
        resource=settings.resource,
        redirect_uri=redirect_uri,
        allow_fixed_redirect_uri=redirect_uri is not None,
        authorization_params=settings.params,
        allow_insecure_http=settings.allow_insecure_http,
        skip_issuer_metadata_validation=settings.allow_issuer_mismatch,
    )


async def _ask_for_login(logins: Logins, auth: UserAuth, challenge: Challenge | None) -> None:
    """Called where an application would open a browser."""
    if challenge and challenge.insufficient_scope:
        await logins.want(auth, challenge.scopes)
        raise AuthorizationRequiredError(reason="insufficient_scope")
    raise AuthorizationRequiredError(reason="expired" if await auth.get_tokens() else "no_tokens")
