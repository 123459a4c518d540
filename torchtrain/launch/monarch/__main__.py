"""`python -m torchtrain.launch.monarch [torchrun's flags] SCRIPT [arguments]`."""

import sys

from torchtrain.launch.monarch.job import launch
from torchtrain.runtime.program import program

with program():
    sys.exit(launch(sys.argv[1:]))
