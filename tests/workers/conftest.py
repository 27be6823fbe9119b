from tests.workers.pool.conftest import folder, one, two  # noqa: F401
