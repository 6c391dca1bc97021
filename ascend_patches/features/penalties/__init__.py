"""Repetition, frequency and presence penalties."""
