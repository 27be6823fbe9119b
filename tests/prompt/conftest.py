from tests.model.conftest import public, served  # noqa: F401
