"""What the routes are built from: access, request bodies, JSON schemas and middleware."""
