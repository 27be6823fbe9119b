from tests.workers.engines.conftest import folder, reach  # noqa: F401
