"""torchrun's interface, for any script, with Monarch as the process manager."""
