"""A seed gives the same tokens however the prompt was cut into steps."""
