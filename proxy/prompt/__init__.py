"""From a request to token ids: rendered afresh, or by extending what a worker has seen."""

from proxy.prompt.ids import TokenIds
from proxy.prompt.stage import PromptStage

__all__ = ["PromptStage", "TokenIds"]
