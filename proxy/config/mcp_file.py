"""The `mcpServers` JSON file that editors keep, read into the keys of `[mcp.servers.NAME]`.

Only keys known to mean nothing here are dropped. Any other is passed on to be refused by name,
since it may be a misspelt `deny`.
"""

import io
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from proxy.config.text import expand, read_text
from proxy.core.errors import ConfigError

_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")
_EDITOR_VARIABLE = re.compile(r"\$\{(env:|input:|workspaceFolder\}|userHome\})")

_RENAMED = {
    "type": "transport",
    "transportType": "transport",
    "serverUrl": "url",
    "httpUrl": "url",
    "includeTools": "allow",
    "tools": "allow",
    "excludeTools": "deny",
    "disabledTools": "deny",
}
_EDITORS_OWN = {
    *("alwaysAllow", "autoApprove", "dev", "gallery", "icon", "name", "source"),
    *("trust", "version", "watchPaths"),
}
_RENAMED_IN_OAUTH = {
    "clientId": "client_id",
    "clientSecret": "client_secret",
    "redirectUri": "redirect_uri",
}
_LONGEST_SECONDS = 3600


def read_servers(path: Path) -> dict[str, Any]:
    document = _parse(path)
    document = document if isinstance(document, dict) else {}
    if isinstance(document.get("mcp"), dict):  # VS Code's settings.json has it one level down.
        document = document["mcp"]
    keys = [key for key in ("mcpServers", "servers") if key in document]
    if len(keys) != 1 or not isinstance(entries := document[keys[0]], dict):
        raise ConfigError(f'{path} should hold one object named "mcpServers" or "servers"')
    servers = {}
    for name, entry in entries.items():
        try:
            servers[name] = _translate(entry, path.parent)
        except ConfigError as error:
            raise ConfigError(f"{path}, server {name}: {error}") from None
    return servers


def _parse(path: Path) -> Any:
    def blank(match: re.Match[str]) -> str:
        """Keeps strings, and keeps the place of all that follows for error messages."""
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members and members[key] != value:
                raise ConfigError(f"{path} gives the key {key!r} twice in one object")
            members[key] = value
        return members

    text = _TRAILING_COMMA.sub(blank, _COMMENT.sub(blank, read_text(path)))
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None


def _translate(entry: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ConfigError("should be an object")
    disabled = entry.pop("disabled", None)
    if not isinstance(disabled, bool | None):
        raise ConfigError("disabled should be true or false")
    if disabled or entry.get("enabled") is False:
        # Its variables may well be unset, so the rest is not read.
        return {"enabled": False}
    table: dict[str, Any] = {}
    for key, value in entry.items():
        if key in _EDITORS_OWN or value is None:
            continue
        if key == "description":  # Prose, in which `${` is no variable.
            table |= {key: value} if isinstance(value, str) else {}
            continue
        if (name := _RENAMED.get(key) or key) in table:
            raise ConfigError(f"{key} repeats another key, which also means {name}")
        table[name] = expand(
            value, lambda text: _EDITOR_VARIABLE.sub(partial(_plain, folder), text)
        )
    if "http" in str(table.get("transport")).lower():  # streamable-http, streamableHttp, ...
        table["transport"] = "http"
    if table.get("transport") == "local":
        table["transport"] = "stdio"
    if isinstance(table.get("envFile"), str) and isinstance(env := table.get("env", {}), dict):
        text = read_text(folder / Path(table.pop("envFile")).expanduser())
        listed = dotenv_values(stream=io.StringIO(text), interpolate=False)
        table["env"] = {name: value for name, value in listed.items() if value is not None} | env
    if isinstance(oauth := table.get("oauth"), dict):
        table["oauth"] = _translate_oauth(oauth)
    # Some editors count seconds, up to an hour, and others milliseconds.
    if isinstance(timeout := table.get("timeout"), int | float) and timeout > _LONGEST_SECONDS:
        table["timeout"] = timeout / 1000
    if isinstance(cwd := table.get("cwd", "."), str):
        table["cwd"] = folder / Path(cwd).expanduser()
    return table


def _translate_oauth(entry: dict[str, Any]) -> dict[str, Any] | bool:
    table = {_RENAMED_IN_OAUTH.get(key, key): value for key, value in entry.items()}
    if port := table.pop("callbackPort", None):
        table.setdefault("redirect_uri", f"http://localhost:{port}/callback")
    return table.pop("enabled", True) is not False and table


def _plain(folder: Path, variable: re.Match[str]) -> str:
    """A variable of VS Code or Cursor as text, or as the start of a `${VAR}` for `expand`."""
    if variable[1] == "input:":
        raise ConfigError("only an editor can ask for ${input:...}; use ${VARIABLE}")
    workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    known = {"workspaceFolder}": str(workspace), "userHome}": str(Path.home())}
    return known.get(variable[1], "${")
