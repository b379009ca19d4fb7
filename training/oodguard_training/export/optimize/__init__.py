"""Lossy ways to make a graph faster: lower precision, and token merging."""
