"""The commands other than `train`."""
