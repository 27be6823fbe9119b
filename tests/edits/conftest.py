from tests.edits.rig import rig, shared

__all__ = ["rig", "shared"]
