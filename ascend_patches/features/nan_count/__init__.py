"""The count of NaNs in the logits."""
