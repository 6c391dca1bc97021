"""Keeps a V1 step with draft tokens inside its tensors."""
