"""The bundle: a folder with a graph, its threshold and a manifest."""

from oodguard.bundle.reading import Bundle

__all__ = ["Bundle"]
