"""One rank of a training job, or the whole job when no launcher started it: `python train.py [CONFIG] [flags]`."""

import torchtrain
from torchtrain.cli import config_from_command_line
from torchtrain.runtime.malloc import restart_without_thread_cache
from torchtrain.runtime.program import program

if __name__ == "__main__":
    restart_without_thread_cache()
    with program():
        config = config_from_command_line()
        torchtrain.train(config)
