"""Text to ids. tokenizer.py has the interface; loading.py, extend.py and train.py give a tokenizer."""

from torchtrain.datasets.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
