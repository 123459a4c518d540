"""A token cache that an earlier torchtrain built keeps opening. Never build test/stored/cache-v1 again."""

import shutil
from pathlib import Path

import sentencepiece
from support.data import corpus_of

STORED = Path(__file__).parents[1] / "stored" / "cache-v1"
PIECES = [
    "The cat sat on the mat.\nThe café shut at ten.",
    "### Instruction:\nName the cat.\n\n### Response:\n",
    "Tom",
]


def stamps(cache):
    files = [*cache.glob("*/tokens/*/*"), *cache.glob("*/tokenizers/*")]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_a_version_1_cache_opens_without_a_rebuild_and_gives_its_tokens(tmp_path, caplog):
    copy = shutil.copytree(STORED, tmp_path / "copy")
    before = stamps(copy / "cache")
    options = {"vocab_size": 320, "cache_folder": str(copy / "cache"), "packing": "split"}  # the only packing it had
    samples = corpus_of(copy / "data", tokenizer=None, **options).train
    assert stamps(copy / "cache") == before

    (model,) = STORED.glob("cache/v1/tokenizers/*.model")
    text, prompt, response = sentencepiece.SentencePieceProcessor(model_file=str(model)).encode(PIECES)
    window = samples.streams[0].read(0, samples.n_tokens)
    assert window.tokens.tolist() == [1, *text, 2, 1, *prompt, *response, 2]
    assert window.tokens[window.is_target].tolist() == [1, *text, 2, *response, 2]
    assert window.opens.nonzero()[0].tolist() == [0, len(text) + 2]
    assert "left out 1 record with no response" in caplog.text
    # Checkpoints hold this, and refuse to resume on another.
    assert samples.fingerprint == "d087ebe160f2282a81ec24299091df75"
