"""Bad words."""
