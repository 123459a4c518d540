"""generate draws what transformers would, and streams it as whole characters."""

import io
import json
import sys
import unicodedata
from collections import Counter
from itertools import islice

import pytest
import torch
from support.hugging_face import ROWS, edit_json, save_random_llama, their_model, their_tokenizer
from support.runs import rows, run, small, train_or_error

from torchtrain import train
from torchtrain.cli import main
from torchtrain.commands.generate import load_model, stream_text
from torchtrain.models.sampling import Sampling, sample
from torchtrain.pretrained.model_source import open_source

GREEDY = ["--temperature=0", "--device=cpu", "--precision=float32"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate") / "llama"
    save_random_llama(folder)
    return folder


def printed(capsys, name, *flags):
    capsys.readouterr()
    assert main(["generate", str(name), *flags]) == 0
    return capsys.readouterr().out


def as_shown(text):
    """A random model writes control characters too, which are printed spelt out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\t\n" else c for c in text)


def their_greedy_ids(folder, prompt, n):
    tokenizer = their_tokenizer(folder)
    unknown = list(range(len(tokenizer), ROWS))
    inputs = tokenizer(prompt, return_tensors="pt")
    return their_model(folder).generate(**inputs, max_new_tokens=n, suppress_tokens=unknown)[0].tolist()


@pytest.mark.parametrize("prompt", ["the mesh", "", "loss of. " * 200], ids=["short", "empty", "several chunks"])
def test_greedy_text_is_transformers_own(llama, capsys, prompt):
    expected = their_tokenizer(llama).decode(their_greedy_ids(llama, prompt, 30), skip_special_tokens=True)
    assert printed(capsys, llama, f"--prompt={prompt}", "--max-new-tokens=30", *GREEDY) == as_shown(expected) + "\n"


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_it_stops_at_any_end_that_the_models_files_name(tmp_path, capsys, file):
    save_random_llama(tmp_path / "llama")
    ids = their_greedy_ids(tmp_path / "llama", "the", 8)
    if file == "config.json":
        (tmp_path / "llama/generation_config.json").unlink()
    edit_json(tmp_path / "llama" / file, eos_token_id=[1, ids[-1]])
    expected = their_tokenizer(tmp_path / "llama").decode(ids[1 : ids.index(ids[-1])])
    assert printed(capsys, tmp_path / "llama", "--prompt=the", *GREEDY) == as_shown(expected) + "\n"


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 7, 1), (2, 0, 0.6), (1.5, 20, 0.8)])
def test_the_distribution_is_that_of_transformers_warpers(temperature, top_k, top_p):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = scores = 2 * torch.randn(1, 100, generator=torch.Generator().manual_seed(0))
    for warper in TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 100), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    ours = Sampling(temperature, top_k, top_p).probabilities(logits[0])
    torch.testing.assert_close(ours.float(), scores[0].softmax(0))


@pytest.mark.slow
def test_a_seed_repeats_a_sample_and_each_flag_changes_it(llama, capsys):
    def text(*flags):
        return printed(capsys, llama, "--prompt=the", "--max-new-tokens=20", "--precision=float32", *flags)

    assert text("--seed=1") == text("--seed=1") != text("--seed=2")
    assert len({text("--temperature=5") for _ in range(5)}) > 1
    assert text("--top-k=1") == text("--top-p=1e-9") == text("--temperature=1e-30") == text("--temperature=0")


def test_rows_that_the_tokenizer_lacks_are_never_drawn(llama):
    model, hot = load_model(open_source(str(llama))), Sampling(temperature=100, seed=0)
    assert max(islice(sample(model, [0], hot, ROWS), 100)) >= 280
    assert max(islice(sample(model, [0], hot, 280), 100)) < 280


def test_each_token_is_read_once(llama):
    model, lengths = load_model(open_source(str(llama))), Counter()
    model.register_forward_pre_hook(lambda _, arguments: lengths.update([arguments[0].size(1)]))
    list(islice(sample(model, [0, 5, 6], Sampling(), 280), 10))
    assert lengths == {3: 1, 1: 9}


def test_text_streams_as_it_is_drawn_but_never_as_half_a_character(llama):
    tokenizer = open_source(str(llama)).tokenizer()
    tokens = iter(tokenizer.encode("é日🙂x"))  # a token for each byte
    pieces = stream_text(tokenizer, tokenizer.encode("the"), tokens)
    assert [next(pieces) for _ in range(3)] == ["é", "日", "🙂"]
    assert list(tokens) == tokenizer.encode("x")


@pytest.mark.slow
def test_a_sentence_learnt_on_2x2_is_completed_by_one_process_with_no_group_and_no_trainer(ranks, tmp_path):
    sentence = "Seven naïve ranks shard a tiny llama, and none of them drops a token."
    (tmp_path / "data.jsonl").write_text((json.dumps({"text": sentence}) + "\n") * 20)
    keys = {"data__dataset": str(tmp_path / "data.jsonl"), "training__steps": 40, "optimizer__lr": 2e-2}
    keys |= {"training__seq_len": 96, "training__global_batch_size": 2, "lr_scheduler__decay_fraction": 0.3}
    config = small(tmp_path / "run", parallelism__tensor_parallel_degree=2, model__n_layers=1, **keys)
    assert all(result.finished for result in ranks(4)(train_or_error, config))
    assert rows(tmp_path / "run")[-1]["loss"] < 0.1
    script = (
        "import sys, torch; from torchtrain.cli import main; main(sys.argv[1:]); "
        "assert not torch.distributed.is_initialized() and 'torchtrain.startup.run' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "generate", "run", "--prompt", "Seven", *GREEDY]
    assert run(command, tmp_path) == (0, sentence + "\n")


@pytest.mark.slow
def test_chat_asks_an_instruction_as_it_was_trained(tmp_path, capsys):
    answers = {"Name a colour.": "Deep blue.", "Name a bird.": "A grey heron."}
    records = [{"instruction": question, "output": answer} for question, answer in answers.items()]
    (tmp_path / "data.json").write_text(json.dumps(records * 20))
    keys = {"training__steps": 80, "training__seq_len": 64, "optimizer__lr": 1e-2, "data__mask_documents": True}
    train(small(tmp_path / "run", data__dataset=str(tmp_path / "data.json"), model__n_layers=1, **keys))
    for question, answer in answers.items():
        assert printed(capsys, tmp_path / "run", "--chat", "--prompt", question, *GREEDY) == answer + "\n"


@pytest.mark.parametrize("piped", ["the\nmesh\n", "\ufeffthe\r\nmesh\r\n", "the\nmesh"])
def test_a_prompt_comes_from_a_pipe_unless_a_flag_gives_one(llama, capsys, monkeypatch, piped):
    monkeypatch.setattr(sys, "stdin", io.StringIO(piped))
    expected = printed(capsys, llama, "--prompt=the\nmesh", "--max-new-tokens=9", *GREEDY)
    assert printed(capsys, llama, "--max-new-tokens=9", *GREEDY) == expected


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_tools_reach_the_template_as_a_serving_client_sends_them(tmp_path, capsys, monkeypatch, command):
    model, tokenizer = save_random_llama(tmp_path / "llama"), their_tokenizer(tmp_path / "llama")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ tools | tojson }}"
    tokenizer.save_pretrained(tmp_path / "llama")
    tool = {"name": "tide", "parameters": {}}
    options = {"tools": [{"type": "function", "function": tool}], "add_generation_prompt": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "a rank"}], **options)
    ids = model.generate(**inputs, max_new_tokens=8, suppress_tokens=list(range(len(tokenizer), ROWS)))
    expected = tokenizer.decode(ids[0, inputs["input_ids"].size(1) :]).removesuffix("</s>")
    (tmp_path / "tools.json").write_text(json.dumps([tool]), encoding="utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.StringIO("a rank"))
    capsys.readouterr()
    main([command, str(tmp_path / "llama"), f"--tools={tmp_path / 'tools.json'}", "--max-new-tokens=8", *GREEDY])
    assert capsys.readouterr().out == as_shown(expected) + "\n"


def test_a_chat_of_several_turns_is_transformers_own(tmp_path, capsys, monkeypatch):
    model, tokenizer = save_random_llama(tmp_path / "llama"), their_tokenizer(tmp_path / "llama")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "llama")
    turns, expected = [{"role": "system", "content": "a token"}], ""
    for message in ("the mesh", "a rank"):
        turns.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=8, suppress_tokens=list(range(len(tokenizer), ROWS)))
        response = tokenizer.decode(ids[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)
        turns.append({"role": "assistant", "content": response.strip()})
        expected += response + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("the mesh\n\na rank"))
    capsys.readouterr()
    assert main(["chat", str(tmp_path / "llama"), "--system=a token", "--max-new-tokens=8", *GREEDY]) == 0
    assert capsys.readouterr().out == as_shown(expected)


@pytest.mark.parametrize(
    "flags",
    [
        ["--temperature", "-1"],
        ["--temperature", "nan"],
        ["--top-k", "-2"],
        ["--top-p", "90"],
        ["--seed", "-1"],
        ["--max-new-tokens", "0"],
        ["--prompt", "caf\udce9"],
        ["--training.steps", "3"],
        ["--tools", "missing.json"],
        ["--tools", __file__],
    ],
)
def test_a_bad_flag_is_named(llama, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", str(llama), *flags])
    assert flags[0] in capsys.readouterr().err
