"""Pure functions from facts and settings to a decision with its reason."""
