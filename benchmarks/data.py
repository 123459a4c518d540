"""How fast `prepare` is beside the bare tokenizer, and how it scales.

    python benchmarks/data.py [--megabytes 50 500] [--shapes text json files] [--tokenizer PATH]

The text is the running Python's library, repeated, in documents of 4,000 characters. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from torchtrain.config.data import DataSection, ValidationSection
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import Corpus, prepare_corpus, show_documents

DOCUMENT_CHARS = 4000
BARE_MEGABYTES = 20


def prepare(dataset: str, tokenizer: Path | None, cache: Path) -> Corpus:
    data = DataSection(dataset=dataset, cache_folder=str(cache))
    given = TokenizerSection(path=tokenizer and str(tokenizer))
    return prepare_corpus(data, given, ValidationSection(), seq_len=2048, default_vocab_size=32000)


def documents(pool: list[str], megabytes: int) -> Iterator[str]:
    return islice(cycle(pool), megabytes * 10**6 // DOCUMENT_CHARS)


def write(shape: str, texts: Iterator[str], folder: Path) -> Path:
    if shape == "files":
        for i, text in enumerate(texts):
            path = folder / "files" / str(i // 1000) / f"{i}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return folder / "files"
    path = folder / ("one.txt" if shape == "text" else "one.json")
    with path.open("w", encoding="utf-8") as file:
        if shape == "text":
            file.writelines(texts)
        else:
            file.writelines(("," if i else "[") + json.dumps({"text": text}) for i, text in enumerate(texts))
            file.write("]")
    return path


def bare_seconds(tokenizer: Path, texts: list[str]) -> float:
    """The library alone, on all cores, with the texts already in memory."""
    if (tokenizer / "tokenizer.json").exists():
        from tokenizers import Tokenizer

        model = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
        encode = model.compile().encode_batch if hasattr(model, "compile") else model.encode_batch_fast
        started = time.perf_counter()
        encode(texts, add_special_tokens=False)
    else:
        from sentencepiece import SentencePieceProcessor

        model = SentencePieceProcessor(model_file=str(tokenizer / "tokenizer.model"))
        started = time.perf_counter()
        model.encode(texts, num_threads=len(os.sched_getaffinity(0)))
    return time.perf_counter() - started


def measure(dataset: Path, tokenizer: Path, cache: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes."""
    started, cpu = time.perf_counter(), time.process_time()
    prepare(str(dataset), tokenizer, cache)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    # getrusage would count the parent's peak too.
    return seconds, cpu, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--shapes", nargs="*", choices=["text", "json", "files"], default=["text", "json", "files"])
    parser.add_argument("--tokenizer", help="default: one trained on the text")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home, tokenizer = Path(scratch), Path(scratch, "tokenizer")
        started = time.perf_counter()
        corpus = prepare("stdlib", arguments.tokenizer, home / "stdlib")
        print(f"stdlib from a cold cache: {time.perf_counter() - started:.1f} s")
        corpus.tokenizer.save(tokenizer)
        text = "".join(show_documents(corpus.train, 10**6))
        pool = [text[i : i + DOCUMENT_CHARS] for i in range(0, len(text) - DOCUMENT_CHARS, DOCUMENT_CHARS)]

        print("shape     MB  seconds  CPU s   MB/s  bare MB/s  of bare  peak MB")
        for shape in arguments.shapes:
            for megabytes in arguments.megabytes:
                with tempfile.TemporaryDirectory() as folder:
                    dataset = write(shape, documents(pool, megabytes), Path(folder))
                    os.sync()
                    bare = BARE_MEGABYTES / in_new_process(bare_seconds, tokenizer, [*documents(pool, BARE_MEGABYTES)])
                    seconds, cpu, peak = in_new_process(measure, dataset, tokenizer, Path(folder, "cache"))
                speed = megabytes / seconds
                row = f"{shape:6}{megabytes:6}{seconds:9.1f}{cpu:7.1f}{speed:7.1f}"
                print(f"{row}{bare:11.1f}{speed / bare:9.0%}{peak:9.0f}", flush=True)


if __name__ == "__main__":
    main()
