"""A strict authorization server, and an MCP server that takes only its tokens.

A refresh token works once. A second use ends the whole login, as it does at many real issuers.
"""

import asyncio
import base64
import hashlib
import secrets
from contextlib import asynccontextmanager

import aiohttp
import jwt
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from yarl import URL

SECRET = "hush-client"
TOOLS = ("read", "write", "quote", "complain")


class Authority:
    def __init__(self):
        self.issuer = self.url = self.public_key = self.alias = None
        self.access, self.refresh = {}, {}
        """The valid tokens, each with its scopes."""
        self.grants, self.asked, self.calls = [], [], []
        self.seen = []
        """The Authorization header of each request to the MCP server."""
        self.lifetime = 3600
        self.down = self.declines = False
        self._codes = {}

    def routes(self):
        return [
            web.get("/.well-known/oauth-authorization-server", self._metadata),
            web.post("/register", self._register),
            web.get("/authorize", self._authorize),
            web.post("/token", self._token),
            web.post("/revoke", self._revoke),
        ]

    def guarded_routes(self):
        return [
            web.get("/.well-known/oauth-protected-resource/mcp", self._resource),
            web.route("*", "/mcp", self._mcp),
        ]

    async def _metadata(self, _):
        paths = {"authorization": "authorize", "registration": "register", "revocation": "revoke"}
        places = {f"{k}_endpoint": f"{self.issuer}/{v}" for k, v in paths.items()}
        places |= {"issuer": self.alias or self.issuer, "token_endpoint": f"{self.issuer}/token"}
        return web.json_response(places | {"code_challenge_methods_supported": ["S256"]})

    async def _resource(self, _):
        about = {"resource": self.url, "authorization_servers": [self.issuer]}
        return web.json_response(about | {"scopes_supported": ["read"]})

    async def _register(self, request):
        return web.json_response(await request.json() | {"client_id": "registered"}, status=201)

    async def _authorize(self, request):
        self.asked.append(query := dict(request.query))
        self._codes[code := secrets.token_hex(8)] = query
        answer = {"error": "access_denied"} if self.declines else {"code": code}
        raise web.HTTPFound(URL(query["redirect_uri"]) % (answer | {"state": query["state"]}))

    async def _token(self, request):
        form = await request.post()
        if self.down:
            return web.Response(status=503)
        self.grants.append(grant := form["grant_type"].rpartition(":")[2])
        assert form["resource"] == self.url
        await asyncio.sleep(0.05)  # Long enough for two refreshes to overlap.
        scope = form.get("scope", "")
        if grant == "authorization_code":
            query = self._codes.pop(form["code"])
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            assert base64.urlsafe_b64encode(digest).decode().strip("=") == query["code_challenge"]
            scope = query["scope"]
        elif grant == "refresh_token":
            if (scope := self.refresh.pop(form["refresh_token"], None)) is None:
                self.end_logins()
                return _refusal("invalid_grant", form)
        elif not self._proves(request, form):
            return _refusal("invalid_client", form)
        # As long as a real JWT, and so longer than what an error may quote.
        tokens = {"access_token": f"hush-{secrets.token_hex(400)}", "token_type": "Bearer"}
        self.access[tokens["access_token"]] = scope
        if grant in ("authorization_code", "refresh_token"):
            tokens["refresh_token"] = f"hush-{secrets.token_hex(8)}"
            self.refresh[tokens["refresh_token"]] = scope
        return web.json_response(tokens | {"expires_in": self.lifetime})

    def _proves(self, request, form):
        if signed := form.get("client_assertion"):
            algorithms = ["ES256", "EdDSA", "RS256"]
            claims = jwt.decode(signed, self.public_key, algorithms, audience=self.issuer)
            return claims["sub"] == "robot"
        basic = "Basic " + base64.b64encode(f"robot:{SECRET}".encode()).decode()
        return form.get("assertion") == SECRET or request.headers.get("authorization") == basic

    async def _revoke(self, request):
        if (await request.post())["token"] in self.refresh:
            self.end_logins()
        return web.Response()

    def end_logins(self):
        self.access.clear()
        self.refresh.clear()

    async def _mcp(self, request):
        self.seen.append(header := request.headers.get("authorization"))
        if (scope := self.access.get((header or "").removeprefix("Bearer "))) is None:
            place = URL(self.url).with_path("/.well-known/oauth-protected-resource/mcp")
            return _challenge(401, f'resource_metadata="{place}"')
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        name = message.get("params", {}).get("name")
        if name == "write" and "write" not in scope.split():
            return _challenge(403, 'error="insufficient_scope", scope="write"')
        self.calls += [name] if name else []
        answer = _answer(message["method"], name, header)
        return web.json_response({"jsonrpc": "2.0", "id": message["id"]} | answer)


def _answer(method, name, header):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "vault", "version": "1"}}
        return {"result": about | {"protocolVersion": "2025-11-25"}}
    if method == "tools/list":
        return {
            "result": {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in TOOLS]}
        }
    if name in (None, "complain"):
        return {"error": {"code": -32000 if name else -32601, "message": f"Bad {header}."}}
    return {
        "result": {"content": [{"type": "text", "text": header if name == "quote" else "done"}]}
    }


def _refusal(error, form):
    """It quotes the request, secrets and all."""
    return web.json_response({"error": error, "error_description": str(dict(form))}, status=400)


def _challenge(status, parameters):
    return web.Response(status=status, headers={"www-authenticate": f"Bearer {parameters}"})


@asynccontextmanager
async def running_authority():
    authority, issuing, guarded = Authority(), web.Application(), web.Application()
    issuing.add_routes(authority.routes())
    guarded.add_routes(authority.guarded_routes())
    async with Site(issuing) as issuer, Site(guarded) as server:
        authority.issuer, authority.url = str(issuer.make_url("")), str(server.make_url("/mcp"))
        yield authority


async def visit(url, follow=True):
    """As a browser does. Without `follow`, this gives the address that it is sent to."""
    async with aiohttp.ClientSession() as http, http.get(url, allow_redirects=follow) as reply:
        return reply.headers.get("location")
