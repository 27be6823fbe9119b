from tests.workers.pool.conftest import folder, one  # noqa: F401
