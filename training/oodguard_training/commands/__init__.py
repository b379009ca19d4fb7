"""CLI commands, one a file. Each imports torch only when it is called."""
