"""One adapter for each engine's protocol, and the way from a URL to the right one."""

from proxy.workers.engines.probe import check_protocol, connect

__all__ = ["check_protocol", "connect"]
