"""Compares another release's source with what the patches were written for, without running it."""
