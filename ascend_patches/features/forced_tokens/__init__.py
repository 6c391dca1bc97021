"""Thinking budgets and trace replay in the 310P's own V2 sampler, which has neither."""
