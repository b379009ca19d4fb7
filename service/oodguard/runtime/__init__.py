"""Running a graph: sessions, the choice of variant, and batching."""
