from functools import cache

import pytest

from tests.model.models import PUBLIC, Served, write_public


@pytest.fixture(scope="session")
def public(tmp_path_factory):
    """Serves a public template by its name, from a folder whose name gives nothing away."""
    return cache(lambda name: Served(write_public(tmp_path_factory.mktemp("m"), name)))


@pytest.fixture(params=PUBLIC)
def served(request, public):
    return public(request.param)
