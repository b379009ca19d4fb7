"""What the service stores: the database, revisions of γ, swaps and the admin token."""
