"""Teaching a guard to reject what looks like a few example photos."""
