"""`harden`: a certified detector, trained and joined to a finished bundle."""
