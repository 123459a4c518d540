"""What a peer gets from compare.py, and what it tells it."""

import ctypes
import json
import sys

job = json.loads(sys.argv[1])


def start_training(model) -> None:
    """Take torchtrain's malloc settings, and state the model's size, which must be that of torchtrain's."""
    for setting in job["mallopt"]:
        ctypes.CDLL(None).mallopt(*setting)
    print(f"model: {sum(p.numel() for p in model.parameters()):,} parameters", flush=True)
