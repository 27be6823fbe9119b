"""A model's workers: the pool, a lease on one of them, and how each engine is spoken to."""

from proxy.workers.adapter import WorkerInfo
from proxy.workers.pool import Pool, WorkerStatus

__all__ = ["Pool", "WorkerInfo", "WorkerStatus"]
