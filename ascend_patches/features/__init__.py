"""One folder a feature. docs/adding-a-patch.md says what a folder holds."""
