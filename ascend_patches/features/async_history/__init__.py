"""Histories under async scheduling."""
