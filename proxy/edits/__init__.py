"""Edits that keep a long conversation inside the model's context.

Only a request that has `edits` passes these stages, or has them imported. They keep no state: a
history is edited the same way at every turn and on every replica.
"""

from proxy.edits.editor import Editor
from proxy.edits.usage import with_summaries

__all__ = ["Editor", "with_summaries"]
