"""One adapter for each engine's protocol, and the way from a URL to the right one."""

from proxy.workers.engines.probe import ChatFactory, check_protocol, connect

__all__ = ["ChatFactory", "check_protocol", "connect"]
