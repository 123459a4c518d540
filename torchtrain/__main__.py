"""The entry point of `torchtrain` and of `python -m torchtrain`."""

import sys

from torchtrain.cli import main as run

if __name__ == "__main__":
    sys.exit(run())
