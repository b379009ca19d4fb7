"""The one path that calibrates a graph, checks it, and writes its bundle."""
