"""Refuses, in the front end, a request that the engine cannot serve."""
