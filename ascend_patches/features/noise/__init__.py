"""The random noise from which V1 draws tokens."""
