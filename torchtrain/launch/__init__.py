"""Starts processes, and no more."""
