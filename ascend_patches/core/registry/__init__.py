"""Reads and checks registry files into frozen records."""
