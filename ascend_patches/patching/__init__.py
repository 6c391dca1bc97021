"""Puts the patches in place in this process, and reports on them. It knows no feature."""
