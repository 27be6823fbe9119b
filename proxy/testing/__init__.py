"""A kit for testing plugins and agents against the real proxy, with no model and no network."""

from proxy.testing.model import write_model
from proxy.testing.script import Received, Reply
from proxy.testing.server import running_proxy
from proxy.testing.worker import ScriptedWorker

__all__ = ["Received", "Reply", "ScriptedWorker", "running_proxy", "write_model"]
