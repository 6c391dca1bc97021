"""A stand-in for an Ascend machine: its rules, its Python packages, and steps to run on it."""
