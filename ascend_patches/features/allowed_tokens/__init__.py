"""`allowed_token_ids`."""
