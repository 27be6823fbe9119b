"""The proofs that get a token with nobody at a browser."""

import asyncio
import time
import uuid
from functools import partial

import httpx2
import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp.client.oauth import (
    AssertionProvider,
    AuthorizationServerMetadata,
    Discovery,
    Grant,
    GrantContext,
    OAuthError,
    OAuthSteps,
    RegisteredClient,
    ServerSettings,
    StepContext,
    Tokens,
    client_credentials,
    jwt_bearer,
)

from proxy.config.oauth import OAuthSettings
from proxy.config.text import read_text
from proxy.core.errors import ConfigError
from proxy.mcp.transports import TLS

_ASSERTION_SECONDS = 300
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}


def http_client() -> httpx2.AsyncClient:
    """For an authorization server, which gets none of an MCP server's headers."""
    return httpx2.AsyncClient(verify=TLS)


def grant(settings: OAuthSettings) -> Grant | None:
    if settings.grant == "jwt_bearer":
        return jwt_bearer(partial(_assertion, settings))
    return None if settings.needs_login else client_credentials


def signer(settings: OAuthSettings) -> AssertionProvider | None:
    """Signs with the private key, in place of a secret (RFC 7523). This blocks."""
    if settings.private_key is None:
        return None
    try:
        key = load_pem_private_key(read_text(settings.private_key).encode(), None)
    except (ConfigError, TypeError, UnsupportedAlgorithm, ValueError):
        raise OAuthError("private_key should be a readable PEM key with no passphrase") from None
    if isinstance(key, rsa.RSAPrivateKey):
        algorithm = "RS256"
    elif isinstance(key, ed25519.Ed25519PrivateKey):
        algorithm = "EdDSA"
    elif isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
        algorithm = _CURVES[key.curve.name]
    else:
        raise OAuthError("private_key should be an RSA, P-256, P-384, P-521 or Ed25519 key")

    async def sign(audience: str) -> str:
        now, client = int(time.time()), settings.client_id
        claims = {"iss": client, "sub": client, "aud": audience, "jti": uuid.uuid4().hex}
        times = {"iat": now, "exp": now + _ASSERTION_SECONDS}
        headers = {"kid": settings.key_id} if settings.key_id else None
        return await asyncio.to_thread(jwt.encode, claims | times, key, algorithm, headers)

    return sign


async def _assertion(settings: OAuthSettings, context: GrantContext) -> str:
    assert settings.assertion_file
    try:
        identity = (await asyncio.to_thread(read_text, settings.assertion_file)).strip()
    except ConfigError as error:
        raise OAuthError(f"assertion_file: {error}") from None
    if not identity:
        raise OAuthError("assertion_file is empty")
    if settings.exchange is None:
        return identity
    return (await _exchange(settings, identity, context)).access_token


async def _exchange(settings: OAuthSettings, identity: str, context: GrantContext) -> Tokens:
    """An ID token for an assertion that names this server (RFC 8693)."""
    exchange = settings.exchange
    assert exchange
    place = exchange.token_endpoint
    provider = AuthorizationServerMetadata(issuer=place, token_endpoint=place)
    return await OAuthSteps().request_tokens(
        StepContext(
            server_url=context.server_url,
            settings=ServerSettings(),
            http_client_factory=http_client,
        ),
        Discovery(authorization_server=provider, resource=context.resource),
        RegisteredClient(
            issuer=place, client_id=exchange.client_id, client_secret=exchange.client_secret
        ),
        context.scopes,
        grant_type="urn:ietf:params:oauth:grant-type:token-exchange",
        requested_token_type="urn:ietf:params:oauth:token-type:id-jag",
        subject_token_type="urn:ietf:params:oauth:token-type:id_token",
        subject_token=identity,
        audience=context.issuer,
    )
