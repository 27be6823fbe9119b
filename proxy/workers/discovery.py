"""From a configured URL to the addresses of the workers behind it."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from proxy.config.pool import PoolSettings

_THIS_MACHINE = {"127.0.0.1", "::1"}


async def addresses(url: str, settings: PoolSettings) -> set[str | None]:
    """The IP addresses to dial for `url`, or `{None}` to use it as it is. Raises `OSError`."""
    parts = urlsplit(url)
    name = parts.hostname
    if settings.expand_dns == "never" or not name or "unix" in parts.scheme:
        return {None}
    with suppress(ValueError):
        ip_address(name)
        return {None}
    async with asyncio.timeout(settings.connect_timeout):
        records = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    found = {str(record[4][0]) for record in records}
    # A machine with an address in each family is still one worker.
    chosen = {address for address in found if ":" not in address} or found
    # A public name's addresses are doors to one service, which balances its own load.
    public = settings.expand_dns == "auto" and any(ip_address(one).is_global for one in chosen)
    return {None} if public or found <= _THIS_MACHINE else set(chosen)
