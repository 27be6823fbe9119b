"""A whole proxy inside a test."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


@asynccontextmanager
async def running_proxy(settings: dict[str, Any], *, wait: bool = True) -> AsyncIterator[str]:
    """Serve `settings`, the tables of a `proxy.toml`, on a free loopback port, and give its URL.

    With `wait`, every model is ready by then. The store is temporary unless `settings` has one.
    """
    # Late, since a worker's own process need not load the whole proxy.
    from proxy.config.load import validate
    from proxy.server.serving import serving
    from proxy.server.sockets import bind, url

    with TemporaryDirectory() as folder:
        values = {"store": {"path": str(Path(folder, "store.db"))}} | settings
        # How tokens are gathered must not depend on how busy the test is.
        server = {"port": 0, "shutdown_timeout": 0, "flush_interval": 0}
        values["server"] = server | settings.get("server", {})
        loaded = validate(values, Path())
        with bind(loaded) as sock:
            async with serving(loaded, sock) as gateway:
                async with asyncio.timeout(60):
                    while wait and not all(m.ready or m.error for m in gateway.models):  # noqa: ASYNC110
                        await asyncio.sleep(0.005)
                if gateway.failure.done():
                    raise gateway.failure.result()
                yield url(loaded.server, sock)
