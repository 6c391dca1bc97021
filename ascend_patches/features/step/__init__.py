"""The whole step from logits to tokens. docs/sampling-step.md shows how it works."""
