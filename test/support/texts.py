"""Texts that tokenizers tend to get wrong."""

import argparse
from pathlib import Path

CODE = Path(argparse.__file__).read_text()
TEXTS = [
    *CODE[:30000].split("\n\n"),
    *(" " * n + "x" for n in range(40)),
    *("", " ", "a  b ", "\n\tif x:\r\n", "naïve 日本語 🙂 ﬁn", "1234567", "<0x41>", "bar \u2581\u2582 chart"),
]
