"""The bottom of the chain: a model's workers, and the two stages that generate on them."""

from proxy.workers.adapter import WorkerInfo
from proxy.workers.chat.stage import ChatStage
from proxy.workers.pool import Pool, WorkerStatus
from proxy.workers.tokens import TokenStage

__all__ = ["ChatStage", "Pool", "TokenStage", "WorkerInfo", "WorkerStatus"]
