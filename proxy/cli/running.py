"""A running proxy, as the commands that ask one find it: by `--url`, or by its configuration."""

import ssl
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import httpx2

from proxy.config.load import read_file, validate
from proxy.config.mcp import check_header_value, check_url
from proxy.config.server import ServerSettings
from proxy.config.text import expand
from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.server.guard import keys

_SECONDS = 15
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ANY_MODEL = {"name": "any", "workers": ["http://127.0.0.1"]}


@dataclass(frozen=True, slots=True)
class RunningProxy:
    url: str
    key: str | None = field(repr=False)
    trust: ssl.SSLContext | bool = True

    @classmethod
    def find(cls, options: Namespace) -> Self:
        key = expand(options.key)
        if options.url:  # The configuration's keys go to no other address than its own.
            try:
                return cls(check_url(options.url).rstrip("/").removesuffix("/v1"), key)
            except ValueError as error:
                raise ConfigError(f"--url {error}") from None
        try:
            server, usual = _server(vars(options))
            key = key or usual
        except ConfigError as error:
            raise ConfigError(f"{error}\nto do without the file, pass --url and --key") from None
        host = _LOOPBACK.get(server.host, server.host)
        address = f"[{host}]:{server.port}" if ":" in host else f"{host}:{server.port}"
        if server.cert_file is None:
            return cls(f"http://{address}", key)
        return cls(f"https://{address}", key, _trusting(server.cert_file))

    def ask(self, path: str, body: Json | None = None) -> Any:
        """The JSON that a GET is answered with, or a POST of `body`."""
        url, key = self.url, self.key
        try:
            headers = {"authorization": f"Bearer {check_header_value(key)}"} if key else {}
        except ValueError:
            raise ConfigError("--key should be one line of ASCII text") from None
        if "@" in url:
            raise ConfigError("--url takes no credentials; pass --key")
        try:
            with httpx2.Client(verify=self.trust, trust_env=False, timeout=_SECONDS) as client:
                method = "POST" if body else "GET"
                reply = client.request(method, url + path, headers=headers, json=body)
        except (httpx2.HTTPError, httpx2.InvalidURL, OverflowError) as error:
            cause = str(error) or type(error).__name__
            raise ConfigError(f"no proxy answers at {url}: {cause}") from None
        if reply.status_code in (401, 403):
            raise ConfigError(
                f"{url} refused ({reply.status_code}); pass --key, with a key that may use all"
            )
        try:
            return reply.raise_for_status().json()
        except (httpx2.HTTPError, ValueError):
            raise ConfigError(f"{url}{path} gave no report (status {reply.status_code})") from None


def _server(given: dict[str, Any]) -> tuple[ServerSettings, str | None]:
    """Where the proxy listens, and a key that may see its status. No more of the file is checked,
    since a fault in the rest may be just what is being looked for."""
    path = given.get("config", Path("proxy.toml"))
    values = read_file(path) if "config" in given or path.exists() else {}
    tables = {"server": values.get("server", {}), "models": [_ANY_MODEL]}
    settings = validate(tables, path.parent)
    if not (key := next(keys(settings.server), None)) and not given["key"]:
        callers = values["callers"] if isinstance(values.get("callers"), list) else []
        free = [x for x in callers if isinstance(x, dict) and not {"models", "mcp_servers"} & {*x}]
        named = validate(tables | {"callers": free[:1]}, path.parent).callers
        key = next((key for caller in named for key in keys(caller)), None)
    flags: dict[str, Any] = {name: given[name] for name in ("host", "port") if name in given}
    return settings.server.model_copy(update=flags), key


def _trusting(cert_file: Path) -> ssl.SSLContext:
    # The certificate seldom names loopback, so this very certificate is trusted under any name.
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.check_hostname = False
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        trust.load_verify_locations(cert_file)
    except OSError:
        raise ConfigError("server.cert_file must be a PEM certificate") from None
    return trust
