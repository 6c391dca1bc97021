"""With pipeline stages, a request waits for its last token before its next step."""
