"""Top-k and top-p."""
