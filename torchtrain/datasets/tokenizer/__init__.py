"""Text to ids. base.py has the interface; loader.py and train.py give a tokenizer."""

from torchtrain.datasets.tokenizer.base import Tokenizer

__all__ = ["Tokenizer"]
