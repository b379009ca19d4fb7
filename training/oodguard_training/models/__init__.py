"""Networks: loading them, normalising their input, and reading their features."""
