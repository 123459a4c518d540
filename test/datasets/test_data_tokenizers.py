"""Tokenizers give their own libraries' tokens, and a trained one gives back any text."""

import json
import shutil

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from support.data import (
    CHATML,
    PROSE,
    corpus_of,
    hugging_face_folder,
    new_folder,
    samples_of,
    sentencepiece_file,
    sentencepiece_model,
    target_ids,
    tokens_of,
    write,
)

from torchtrain import UserError
from torchtrain.datasets import load_tokenizer


@pytest.fixture(scope="module")
def trained():
    return corpus_of(write(new_folder() / "a.txt", PROSE), tokenizer=None).tokenizer


@given(text=st.text(st.characters(codec="utf-8")))
@example(text="  a\u2581b \u2581\t\r\n\0<s></s><unk><0x41> \ufeff\ufffd ")
def test_a_trained_tokenizer_gives_back_any_text(trained, text):
    ids = trained.encode(text)
    assert trained.decode(ids) == text
    assert not {trained.bos_id, trained.eos_id} & set(ids)


@pytest.mark.parametrize(
    ("text", "vocab_size"),
    [("ab" * 20, 32000), ("".join(map(chr, range(0x4E00, 0x6000))), 300), ("a b" * 9, 260), ("\u2585\t" * 9, 500)],
    ids=["tiny", "many-characters", "least", "reserved-characters"],
)
def test_any_corpus_gets_a_tokenizer_within_the_limit(tmp_path, capfd, text, vocab_size):
    tokenizer = corpus_of(write(tmp_path / "a.txt", text), tokenizer=None, vocab_size=vocab_size, seq_len=1).tokenizer
    assert tokenizer.vocab_size <= min(vocab_size, 300)
    assert tokenizer.decode(tokenizer.encode(text + " new")) == text + " new"
    assert capfd.readouterr() == ("", "")


def test_stdlib_has_32000_pieces_and_the_language_reference_as_prose():
    corpus = corpus_of("stdlib", tokenizer=None, vocab_size=32000)
    assert corpus.tokenizer.vocab_size == 32000
    text = corpus.tokenizer.decode(tokens_of(corpus.train))
    assert "class ArgumentParser(" in text
    assert 'The "assert" statement\n******' in text
    assert "class TestHelpFormattingMetaclass" not in text


@pytest.mark.parametrize("kind", ["exact", "llama", "t5"])
def test_a_long_file_has_the_tokens_of_one_sentencepiece_call(tmp_path, kind):
    model = sentencepiece_model(kind)
    samples = samples_of(write(tmp_path / "a.txt", PROSE), sentencepiece_file(kind))
    # A unigram model's scores lose precision over a long text. This one reads a line break as a space anyway.
    encoded = model.encode(PROSE.splitlines() if kind == "t5" else [PROSE.strip()])
    assert tokens_of(samples) == [1] * (kind != "t5") + [token for ids in encoded for token in ids] + [2]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("text", [PROSE.strip(), "value\n" * 2000 + "end"], ids=["prose", "no-spaces"])
def test_a_long_file_has_the_tokens_of_one_hugging_face_call(tmp_path, kind, text):
    path = hugging_face_folder(kind) / "tokenizer.json"
    ids = tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    assert tokens_of(samples_of(write(tmp_path / "a.txt", text), path)) == [1, *ids, 2]


def test_ids_above_65535_survive_and_saved_truncation_is_ignored(tmp_path):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.add_special_tokens(["<|endoftext|>"])
    model.enable_truncation(2)
    model.save(str(tmp_path / "words.json"))
    samples = samples_of(write(tmp_path / "a.txt", "w1 w65536 w69999"), tmp_path / "words.json")
    assert target_ids(samples) == [65536, 69999, 70000]


@pytest.mark.parametrize("make", [sentencepiece_file, lambda: hugging_face_folder("bytes", CHATML)])
def test_a_saved_tokenizer_is_the_same_tokenizer(tmp_path, make):
    tokenizer = load_tokenizer(make())
    tokenizer.save(tmp_path / "saved")
    again = load_tokenizer(tmp_path / "saved")
    assert (again.fingerprint, again.encode_prompt("a")) == (tokenizer.fingerprint, tokenizer.encode_prompt("a"))
    assert again.fingerprint != load_tokenizer(hugging_face_folder("bytes")).fingerprint


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.model", "words", "not a tokenizer"),
        ("a.model", "", "not a tokenizer"),
        ("a.json", "{}", "not a tokenizer"),
        ("a.model", "IQ== 0\nIg== 1\n", "tiktoken"),
        ("a.model", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.model", None, "No such file"),
    ],
)
def test_a_bad_tokenizer_is_explained(tmp_path, capfd, name, content, problem):
    path = tmp_path / name if content is None else write(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name}.*{problem}.*tokenizer.path"):
        load_tokenizer(path)
    assert capfd.readouterr() == ("", "")


def test_settings_that_transformers_would_read_otherwise_are_logged(tmp_path, caplog):
    from transformers import PreTrainedTokenizerFast

    folder = shutil.copytree(hugging_face_folder(), tmp_path / "tokenizer")
    write(folder / "special_tokens_map.json", json.dumps({"bos_token": "<s>", "eos_token": "<|im_end|>"}))
    assert (PreTrainedTokenizerFast.from_pretrained(folder).eos_token_id, load_tokenizer(folder).eos_id) == (4, 2)
    assert "eos_token is taken as </s> from tokenizer_config.json, but special_tokens_map.json says" in caplog.text

    caplog.clear()
    added = {"4": {"content": "<|im_end|>", "special": True}}
    config = {"eos_token": "</s>", "chat_template": CHATML, "added_tokens_decoder": added}
    write(folder / "tokenizer_config.json", json.dumps(config))
    assert PreTrainedTokenizerFast.from_pretrained(folder).eos_token_id == load_tokenizer(folder).eos_id == 2
    assert not caplog.text
    load_tokenizer(shutil.copy(sentencepiece_file(), folder / "tokenizer.model"))
    assert "tokenizer.model has no special token <|im_end|>" in caplog.text
