"""A kit for testing plugins and agents against the real proxy, with no model and no network."""

from typing import TYPE_CHECKING, Any

from proxy.testing.model import write_model
from proxy.testing.script import Received, Reply
from proxy.testing.worker import ScriptedWorker

if TYPE_CHECKING:
    from proxy.testing.server import running_proxy

__all__ = ["Received", "Reply", "ScriptedWorker", "running_proxy", "write_model"]


def __getattr__(name: str) -> Any:
    """Load the whole proxy only for those who run it; a worker's own process need not."""
    if name != "running_proxy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from proxy.testing.server import running_proxy

    return running_proxy
