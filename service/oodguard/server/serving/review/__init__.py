"""Images kept for an operator to look at, label, export and recalibrate from."""
