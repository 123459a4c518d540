"""The entry point of `torchtrain` and of `python -m torchtrain`."""

import sys

from torchtrain.cli import main
from torchtrain.runtime.malloc import restart_without_thread_cache


def run() -> int:
    if sys.argv[1:2] == ["train"]:
        restart_without_thread_cache()
    return main()


if __name__ == "__main__":
    sys.exit(run())
