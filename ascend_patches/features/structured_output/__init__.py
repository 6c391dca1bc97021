"""Structured output: a JSON schema, a regex or another grammar."""
