"""The tokens that a request has seen, as penalties and bad words both read them."""
