"""DPO, adapters, 4 bits, the commands and a published model, where transformers' own module trains."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.any_model import plainest_model, recorded, their_loss, tuning
from support.checkpoints import stopped
from support.hugging_face import fine_tuning, their_tokenizer
from support.preferences import make_pairs, preferring, with_template, write_pairs
from support.runs import curve, rows, train_or_error

from torchtrain import train
from torchtrain.cli import main
from torchtrain.commands.export import export
from torchtrain.commands.generate import generate
from torchtrain.evaluation.dataset import evaluate
from torchtrain.models.sampling import Sampling

pytestmark = pytest.mark.slow

UNSET = {"model__n_heads": None, "model__hidden_dim": None, "tokenizer__vocab_size": None}
TOKENS = torch.randint(3, 250, (1, 20), generator=torch.Generator().manual_seed(0))


def response_log_prob(model, tokenizer, prompt, response):
    asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(tokenizer.apply_chat_template(prompt + response)["input_ids"])
    targets = ids[1:].masked_fill(torch.arange(1, len(ids)) < len(asked), -100)
    return -their_loss(model, [ids[:-1]], [targets])


@pytest.mark.parametrize(("model_type", "keys"), [("gemma2", {"optimizer__lr": 1e-4}), ("lfm2", {"lora__rank": 4})])
def test_dpos_second_loss_is_that_of_transformers_log_probabilities(model_type, keys, saved, ranks, tmp_path):
    base, pairs = with_template(shutil.copytree(saved(model_type), tmp_path / "base")), make_pairs(3)
    data = write_pairs(tmp_path / "pairs.jsonl", pairs)
    keys = keys | {"training__steps": 2, "training__seq_len": 500}  # a row holds all the pairs
    config = preferring(tmp_path / "run", base, data, **UNSET | keys)
    ranks(2)(stopped, config, 1)
    export(str(tmp_path / "run"), tmp_path / "out")
    train(config)

    tokenizer, trained, reference = their_tokenizer(base), plainest_model(tmp_path / "out"), plainest_model(base)

    def reward(pair, side):
        after, before = (
            response_log_prob(each, tokenizer, pair["prompt"], pair[side]) for each in (trained, reference)
        )
        return 0.1 * (after - before)

    margins = torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in pairs])
    first, second = rows(tmp_path / "run")
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert margins.mean() > 0.01
    assert second["loss"] == pytest.approx(-margins.sigmoid().log().mean().item(), rel=1e-4)


def test_trained_markers_come_before_the_embeddings_scale(saved, ranks, tmp_path):
    base = shutil.copytree(saved("gemma2"), tmp_path / "base")
    tokenizer = their_tokenizer(base)
    tokenizer.add_tokens(["<|says|>", "<|done|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    (tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}<|says|>{{ m.role }}: {{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|says|>assistant:{% endif %}"
    )
    turns = [{"role": "user", "content": "the mesh"}, {"role": "assistant", "content": "rank"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    keys = {"data__dataset": str(tmp_path / "chat.jsonl"), "tokenizer__chat_template": str(tmp_path / "chat.jinja")}
    config = tuning(tmp_path / "run", base, lora__rank=2, parallelism__tensor_parallel_degree=2, **keys)
    ranks(2)(stopped, config, 2)
    export(str(tmp_path / "run"), tmp_path / "out")
    ranks(2)(train_or_error, config)

    before, after = (
        load_file(each / "model.safetensors")["model.embed_tokens.weight"] for each in (base, tmp_path / "out")
    )
    assert (before != after).any(1).nonzero().flatten().tolist() == [280, 281]
    tokenizer, model = their_tokenizer(tmp_path / "out"), plainest_model(tmp_path / "out")
    asked = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    n_targets = len(tokenizer.apply_chat_template(turns)["input_ids"]) - asked.size(1)
    loss = -response_log_prob(model, tokenizer, turns[:1], turns[1:]) / n_targets
    assert rows(tmp_path / "run")[2]["loss"] == pytest.approx(loss.item(), rel=1e-4)

    drawn = model.generate(asked, max_new_tokens=4, do_sample=False, suppress_tokens=list(range(282, 320)))
    answer = generate(str(tmp_path / "out"), "the mesh", Sampling(temperature=0), max_new_tokens=4, chat=True)
    assert "".join(answer).strip() == tokenizer.decode(drawn[0, asked.size(1) :], skip_special_tokens=True).strip()


@pytest.mark.parametrize(("model_type", "degree"), [("gpt2", "data"), ("gemma2", "tensor")])
def test_a_4_bit_base_trains_alike_on_two_ranks_and_exports_what_was_trained(
    model_type, degree, saved, ranks, tmp_path
):
    keys = {"lora__rank": 4, "lora__base_precision": "nf4"}
    config = tuning(tmp_path / "one", saved(model_type), **keys)
    train(config)
    ranks(2)(
        train_or_error,
        tuning(tmp_path / "two", saved(model_type), **keys, **{f"parallelism__{degree}_parallel_degree": 2}),
    )
    for found, wanted in zip(curve(tmp_path / "two"), curve(tmp_path / "one"), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)
    export(str(tmp_path / "one"), tmp_path / "out")
    losses = [evaluate(str(tmp_path / name), config)["loss"] for name in ("one", "out")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("gpt2", ["c_attn", "c_fc"]), ("gemma4", ["q_proj"]), ("deepseek_v3", ["q_b_proj", "o_proj"])],
)
def test_a_peft_adapter_trains_on_and_is_exported_for_peft_again(model_type, targets, saved, tmp_path):
    import peft

    settings = peft.LoraConfig(
        r=4, target_modules=targets, init_lora_weights=False, fan_in_fan_out=model_type == "gpt2"
    )
    adapted = peft.get_peft_model(plainest_model(saved(model_type)), settings).eval()
    adapted.save_pretrained(tmp_path / "given")
    export(str(tmp_path / "given"), tmp_path / "start", text_only=True)
    start = plainest_model(tmp_path / "start")(TOKENS).logits
    torch.testing.assert_close(start, adapted(TOKENS).logits, rtol=1e-4, atol=1e-4)

    train(tuning(tmp_path / "run", saved(model_type), model__init_from=str(tmp_path / "given")))
    export(str(tmp_path / "run"), tmp_path / "merged", text_only=True)
    export(str(tmp_path / "run"), tmp_path / "adapter", adapter=True)
    merged = plainest_model(tmp_path / "merged")(TOKENS).logits
    again = peft.PeftModel.from_pretrained(plainest_model(saved(model_type)), tmp_path / "adapter")
    torch.testing.assert_close(again(TOKENS).logits, merged, rtol=1e-4, atol=1e-4)
    assert (merged - start).abs().max() > 0.01


def test_the_published_gpt2_fine_tunes_on_two_ranks_and_its_export_loads(ranks, tmp_path, capsys):
    name, text = "openai-community/gpt2", "The quick brown fox jumps over the lazy dog."
    (tmp_path / "text.jsonl").write_text(2 * (json.dumps({"text": text}) + "\n"))
    keys = {"data__dataset": str(tmp_path / "text.jsonl"), "data__mask_documents": True, "optimizer__lr": 1e-4}
    sizes = {"training__steps": 2, "training__seq_len": 16, "training__global_batch_size": 2}
    calls = ranks(2)(recorded, train_or_error, fine_tuning(tmp_path / "run", name, **UNSET | keys | sizes))
    export(str(tmp_path / "run"), tmp_path / "out")

    tokenizer = their_tokenizer(tmp_path / "out")
    assert tokenizer(text) == their_tokenizer(name)(text)
    documents, targets = ([torch.tensor(each) for own in calls for each in own[0][i]] for i in (0, 1))
    model, n_targets = plainest_model(tmp_path / "out"), (torch.cat(targets) != -100).sum().item()
    with torch.no_grad():
        before, after = (
            their_loss(each, documents, targets).item() / n_targets for each in (plainest_model(name), model)
        )
    assert rows(tmp_path / "run")[0]["loss"] == pytest.approx(before, rel=1e-4)
    assert after < before - 0.5
    capsys.readouterr()
    assert main(["generate", str(tmp_path / "run"), "--prompt=The quick", "--temperature=0", "--max-new-tokens=3"]) == 0
    drawn = model.generate(torch.tensor([tokenizer("The quick").input_ids]), max_new_tokens=3, do_sample=False)
    assert tokenizer.decode(drawn[0, 2:]) in capsys.readouterr().out
