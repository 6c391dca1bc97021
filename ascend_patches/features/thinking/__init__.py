"""`thinking_token_budget`."""
