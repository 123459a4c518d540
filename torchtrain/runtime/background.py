"""Moved to torchtrain.threads."""

from torchtrain.threads import in_background

__all__ = ["in_background"]
