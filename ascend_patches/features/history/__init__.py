"""Requests' histories, as penalties and bad words both read them. It has no patch of its own."""
