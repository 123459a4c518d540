"""Checkpoints: save, publish, prune, find, verify and load. docs/checkpoints.md gives the format."""
