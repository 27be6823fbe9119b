"""`[mcp.servers.NAME.oauth]`: how the proxy gets its tokens for one server."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from proxy.config.base import LocalFile, LocalPath, Table

_LOOPBACK = re.compile(r"http://(127\.0\.0\.1|localhost|\[::1\]):\d{1,5}(/[^?#{}\s]*)?")
_FOR_BROWSER = ("redirect_uri", "client_metadata_url", "params", "folder")
_NEEDS = {
    "authorization_code": (),
    "client_credentials": ("client_id", "issuer"),
    "jwt_bearer": ("assertion_file", "issuer"),
}


def _address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError("should be a URL that starts with https://, with no password in it")
    return url


def _loopback(url: str) -> str:
    if not _LOOPBACK.fullmatch(url):
        raise ValueError("should be a local URL with a port, like http://127.0.0.1:8765/callback")
    return url


def _split(scopes: Any) -> Any:
    """OAuth itself writes them as one text, with spaces between."""
    scopes = [scopes] if isinstance(scopes, str) else scopes
    if isinstance(scopes, list | tuple) and all(isinstance(each, str) for each in scopes):
        return " ".join(scopes).split()
    return scopes


Text = Annotated[
    str,
    Field(min_length=1, coerce_numbers_to_str=True),
    BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value),
]
Address = Annotated[Text, AfterValidator(_address)]


class Exchange(Table):
    """An identity provider that trades an ID token for the assertion."""

    token_endpoint: Address
    client_id: Text
    client_secret: Text | None = Field(None, repr=False)


class OAuthSettings(Table):
    grant: Literal["authorization_code", "client_credentials", "jwt_bearer"] = "authorization_code"
    issuer: Address | None = None
    """The only authorization server that is trusted. Left out: the one that the server names."""
    client_id: Text | None = None
    """Left out: the proxy registers itself."""
    client_secret: Text | None = Field(None, repr=False)
    private_key: LocalFile | None = None
    key_id: Text | None = None
    scopes: Annotated[tuple[str, ...], BeforeValidator(_split)] | None = None
    resource: Text | None = None
    allow_insecure_http: bool = False
    allow_issuer_mismatch: bool = False

    redirect_uri: Annotated[Text, AfterValidator(_loopback)] | None = None
    client_metadata_url: Address | None = None
    params: dict[str, str] = {}
    """More parameters for the address that the browser opens."""
    folder: LocalPath | None = None

    assertion_file: LocalPath | None = None
    """Read for each token, and not watched: whoever issues it replaces it often."""
    exchange: Exchange | None = None

    @property
    def needs_login(self) -> bool:
        return self.grant == "authorization_code"

    @property
    def token_file(self) -> Path:
        """The SDK chooses the file's name."""
        folder = self.folder or user_data_path("llm-edge-proxy", appauthor=False) / "oauth"
        return folder / "oauth.sqlite3"

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        given = {key for key, value in self if value}
        if missing := [key for key in _NEEDS[self.grant] if key not in given]:
            raise ValueError(f"the grant {self.grant} needs {' and '.join(missing)}")
        proofs = given & {"client_secret", "private_key"}
        if len(proofs) > 1 or (not proofs and self.grant == "client_credentials"):
            raise ValueError("give either client_secret or private_key")
        if proofs and not given >= {"client_id", "issuer"}:
            raise ValueError(
                f"{min(proofs)} needs client_id, and issuer, so that it goes only to that "
                "authorization server and not to any that the MCP server names"
            )
        if "key_id" in given and "private_key" not in given:
            raise ValueError("key_id goes only with private_key")
        if given >= {"client_id", "client_metadata_url"}:
            raise ValueError("give client_id or client_metadata_url, not both")
        for grant, keys in (
            ("authorization_code", _FOR_BROWSER),
            ("jwt_bearer", ("assertion_file", "exchange")),
        ):
            if grant != self.grant and (stray := given.intersection(keys)):
                raise ValueError(f"{min(stray)} goes only with the grant {grant}")
        return self


def _switch(value: Any) -> Any:
    """`true` is a table of defaults. A variable gives it as text."""
    if isinstance(value, bool | str):
        return {"true": {}, "false": None}.get(str(value).lower(), value)
    return value


OAuth = Annotated[OAuthSettings | None, BeforeValidator(_switch)]
