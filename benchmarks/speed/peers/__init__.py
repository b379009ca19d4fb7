"""What a user could assemble without oodguard. Nothing here imports it."""
