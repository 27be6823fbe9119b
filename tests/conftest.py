import gc
import os
import sys
from functools import cache
from importlib.metadata import entry_points

import httpcore2
import pytest

from proxy.cli import tune_grpcio
from proxy.formats import registry
from proxy.testing import write_model


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the tests away from the user's data folder, collector and overrides."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name in list(os.environ):
            if name.startswith(("PROXY_", "OTEL_")):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def one_tls_context():
    """Each client of an SDK would read all the system's certificates again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpcore2, "default_ssl_context", cache(httpcore2.default_ssl_context))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_search_for_parsers():
    """Each proxy would read the metadata of every installed package again."""
    usual, found = list(sys.path), cache(entry_points)

    def search(group):
        return (found if sys.path == usual else entry_points)(group=group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "entry_points", search)
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A model's folder: one token a byte, and a template with thoughts and tool calls."""
    return write_model(tmp_path_factory.mktemp("model"))


def pytest_configure():
    """Importing the SDKs makes many objects that all live on, so collect as seldom as a
    serving proxy does. grpcio too should run as it does there."""
    gc.set_threshold(20_000)
    tune_grpcio()


def pytest_runtest_setup():
    """Loading a model collects garbage. It should not walk the SDKs and every test each time."""
    gc.collect()
    gc.freeze()
