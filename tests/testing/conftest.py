from tests.workers.engines.conftest import reach  # noqa: F401
