"""With pipeline stages, the first stage must know each token before its step."""
