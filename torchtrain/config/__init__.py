"""The config: its schema, and how TOML files and flags become one. Nothing here imports torch."""

from torchtrain.config.load import dump_config, load_config
from torchtrain.config.schema import JobConfig

__all__ = ["JobConfig", "dump_config", "load_config"]
