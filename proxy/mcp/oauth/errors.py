"""The SDK's errors, in terms of the proxy's keys and commands.

Its messages quote no token, secret or reply, though an error's `description` may, and is not used.
"""

import shlex

from mcp.client.oauth import AuthorizationRequiredError, OAuthError, PreRegistrationRequiredError

_WHY_LOG_IN = {
    "no_tokens": "it needs a login",
    "insufficient_scope": "it needs a login with more scopes",
}
_ADVICE = {
    "insecure_server_url": "use https, or set oauth.allow_insecure_http",
    "resource_mismatch": "if that is as it should be, set oauth.resource",
    "issuer_mismatch": "mend oauth.issuer, or if you trust it, set oauth.allow_issuer_mismatch",
    "scope_not_granted": "add them to oauth.scopes",
    "client_rejected": "check oauth.client_id and its secret or key",
    "port_unavailable": "free that port, or change oauth.redirect_uri",
}


def explain(error: OAuthError, label: str) -> str:
    if isinstance(error, AuthorizationRequiredError):
        why = _WHY_LOG_IN.get(error.reason, "its login is no longer accepted")
        return f"{why}; run `proxy login {shlex.quote(label)}`"
    if isinstance(error, PreRegistrationRequiredError):
        return (
            f"{error.issuer!a:.200} does not let the proxy register itself; register a client "
            "there, and set oauth.client_id"
        )
    # A second sentence is advice for a programmer.
    what = str(error).partition(". ")[0]
    return "; ".join(filter(None, [f"OAuth failed: {what}", _ADVICE.get(error.reason)]))
