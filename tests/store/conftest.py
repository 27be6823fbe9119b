import pytest

from proxy.config.store import StoreSettings
from proxy.store import open_store
from tests.redis_server import redis_server, redis_servers  # noqa: F401


@pytest.fixture
async def opened():
    """Opens stores from settings, and closes them afterwards."""
    stores = []

    def open_one(**settings):
        stores.append(open_store(StoreSettings(**settings)))
        return stores[-1]

    yield open_one
    for store in stores:
        await store.aclose()


@pytest.fixture(params=["sqlite", "redis"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return {"path": str(tmp_path / "store.db")}
    return {"url": request.getfixturevalue("redis_server").url}
