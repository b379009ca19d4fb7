"""The networks that `oodguard train` can train."""
