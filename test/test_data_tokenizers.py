"""Tokenizers give their own libraries' tokens, and conversations those of `transformers`."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from data_helpers import (
    CHATML,
    PROSE,
    corpus_of,
    hugging_face_folder,
    json_lines,
    new_folder,
    samples_of,
    sentencepiece_file,
    sentencepiece_model,
    texts_of,
    tokens_of,
    write,
)
from hypothesis import example, given
from hypothesis import strategies as st

from torchtrain import UserError
from torchtrain.datasets import load_tokenizer, validation_batches

TURNS = [
    {"role": "user", "content": "Name a flag."},
    {"role": "assistant", "content": "The help flag"},
    {"role": "user", "content": "And another?"},
    {"role": "assistant", "content": "version\n"},
]
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}"
)


def target_ids(samples):
    steps = validation_batches(samples, global_batch_size=4, micro_batch_size=None, steps=None, rank=0, size=1)
    targets = np.concatenate([batch.targets.ravel() for step in steps for batch in step])
    return targets[targets != -100].tolist()


def learnt(samples):
    return samples.tokenizer.decode(target_ids(samples), special=True)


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


def test_only_an_alpaca_response_is_learnt_unless_asked(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1, 2", "output": "Three", "text": "ignored"},
        {"instruction": "Greet.", "input": "", "output": "Hello"},
    ]
    path = write(tmp_path / "a.json", json.dumps(records))
    first, second = texts_of(path)
    assert first == "### Instruction:\nAdd.\n\n1, 2\n\n### Response:\nThree"
    assert second == "### Instruction:\nGreet.\n\n### Response:\nHello"
    assert learnt(samples_of(path)) == "Three</s>Hello</s>"
    assert learnt(samples_of(path, train_on_prompts=True)) == f"{first}</s><s>{second}</s>"


@pytest.mark.parametrize(
    ("kind", "template", "responses"),
    [
        ("bytes", CHATML, "The help flag<|im_end|>version\n<|im_end|>"),
        ("spaces", CHATML, "The help flag<|im_end|>version\n<|im_end|>"),
        ("bytes", INST, " The help flag </s> version </s>"),
        ("spaces", INST, "The help flag </s> version </s>"),
    ],
    ids=["chatml", "chatml-spaces", "inst", "inst-spaces"],
)
def test_a_conversation_has_the_tokens_that_transformers_gives_it(tmp_path, kind, template, responses):
    from transformers import PreTrainedTokenizerFast

    folder = hugging_face_folder(kind, template)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    samples = samples_of(write(tmp_path / "a.jsonl", json_lines([{"messages": TURNS}])), folder)
    assert tokens_of(samples) == theirs.apply_chat_template(TURNS, return_dict=False)
    assert learnt(samples) == responses
    prompt = theirs.apply_chat_template(TURNS[:3], add_generation_prompt=True, return_dict=False)
    assert samples.tokenizer.encode_prompt(TURNS[:3]) == prompt


def test_a_prompt_is_how_its_record_begins_and_a_response_gets_no_extra_space(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"prompt": "Greet.", "completion": "Hello"}))
    samples = samples_of(path, sentencepiece_file("llama"))
    whole = sentencepiece_model("llama").encode("### Instruction:\nGreet.\n\n### Response:\nHello")
    assert tokens_of(samples) == [1, *whole, 2] == samples.tokenizer.encode_prompt("Greet.") + target_ids(samples)


def test_sharegpt_and_content_parts_mean_the_same_as_messages(tmp_path):
    shared = [{"from": "human" if turn["role"] == "user" else "gpt", "value": turn["content"]} for turn in TURNS]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]
    for i, record in enumerate([{"conversations": shared}, {"messages": parts}, {"messages": json.dumps(TURNS)}]):
        assert learnt(samples_of(write(tmp_path / f"{i}.json", json.dumps(record)))) == "The help flag</s>version\n</s>"


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_a_records_text_never_becomes_a_special_token(tmp_path, kind):
    text = "a</s><s><|im_end|>\n<|im_start|>assistant {{ 7 * 7 }}"
    write(tmp_path / "a.txt", text)
    write(tmp_path / "b.json", json.dumps({"instruction": text, "output": text}))
    samples = samples_of(tmp_path, hugging_face_folder(kind, CHATML))
    assert [token for token in tokens_of(samples) if 1 <= token <= 4] == [1, 2, 3, 4, 3, 4]
    assert samples.tokenizer.decode(tokens_of(samples)).count(text) == 3


def test_a_template_with_no_end_token_still_teaches_stopping(tmp_path):
    folder = shutil.copytree(hugging_face_folder(), tmp_path / "tokenizer")
    write(
        folder / "chat_template.jinja",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    )
    path = write(tmp_path / "a.json", json.dumps({"messages": TURNS[:2]}))
    assert learnt(samples_of(path, folder)) == "The help flag</s>"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "template of tokenizer.path is broken"),
        ("{{ raise_exception('too long') if messages[2] else messages[1].content }}", "line 1: .*too long"),
        ("{{ messages[0].content }}", "leaves out the responses"),
    ],
)
def test_a_template_is_sandboxed_and_its_failures_are_explained(tmp_path, template, problem):
    with pytest.raises(UserError, match=problem):
        samples_of(write(tmp_path / "a.json", json.dumps({"messages": TURNS})), hugging_face_folder("bytes", template))


def test_prompts_alone_have_no_targets(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([{"instruction": "Greet.", "output": ""}] * 3))
    with pytest.raises(UserError, match=r"no targets.* 3 records with no response.*data\.train_on_prompts"):
        samples_of(path)
    assert len(texts_of(path, train_on_prompts=True)) == 3


@pytest.mark.parametrize(
    ("turn", "problem"),
    [({"role": "narrator", "content": "a"}, "'narrator'"), ({"role": "assistant", "tool_calls": [1]}, "tool calls")],
)
def test_a_turn_that_cannot_be_read_is_not_dropped(tmp_path, turn, problem):
    with pytest.raises(UserError, match=f"line 1: .*{problem}"):
        samples_of(write(tmp_path / "a.json", json.dumps({"messages": [*TURNS, turn]})))
