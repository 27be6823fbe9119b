"""OAuth for configured servers, through the SDK. Importing this takes seconds.

Only the configuration can give a server `oauth` settings, so a URL that a request names gets no
token. A serving process never opens a browser. It reads a login from its file for each request, so
all processes, and all configurations of one, share it and take turns to refresh it.
"""

from proxy.mcp.oauth.access import Access
from proxy.mcp.oauth.auth import authorization
from proxy.mcp.oauth.errors import explain

__all__ = ["Access", "authorization", "explain"]
