"""Profiles, detection, the launcher, and the choice of back end."""
