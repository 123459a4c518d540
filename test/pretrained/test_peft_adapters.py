"""Adapters that peft wrote train on here, and ours load there, with whatever trained beside them."""

import copy
import json
import shutil

import pytest
import torch
from support.checkpoints import stopped
from support.fake_hub import serve_hub
from support.family_settings import SETTINGS, SIZES
from support.hugging_face import (
    ROWS,
    TOKENS,
    edit_json,
    fine_tuning,
    logit_gap,
    save_random_llama,
    save_random_model,
    their_model,
    their_tokenizer,
    with_auto_peft,
    with_peft,
)
from support.runs import logged, rows

from torchtrain import UserError, load_config, train
from torchtrain.commands.export import export
from torchtrain.config import dump_config
from torchtrain.config.families import FAMILIES
from torchtrain.models import Llama
from torchtrain.pretrained.model_source import open_source
from torchtrain.startup.local_shape import assumed_values, local_shape

KEYS = {"optimizer__lr": 2e-2, "training__steps": 3}
NO_SHAPE = {f"model__{key}": None for key in ("n_heads", "n_layers", "hidden_dim")}
SAVED = ["embed_tokens", "lm_head"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """`bases(kind)` is the folder of a random model that transformers wrote."""
    import transformers

    root = tmp_path_factory.mktemp("bases")

    def folder(kind):
        if (root / kind).exists():
            return root / kind
        if kind in ("tied", "untied"):
            save_random_llama(root / kind, tied=kind == "tied")
        elif kind == "gpt2":
            save_random_model(root / kind, transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=ROWS))
        else:
            settings = copy.deepcopy(SIZES | SETTINGS[kind])
            save_random_model(root / kind, transformers.AutoConfig.for_model(FAMILIES[kind].model_type, **settings))
        return root / kind

    return folder


def save_adapter(folder, base, vocab_size=None, **settings):
    """By peft, with all that would train moved from its start."""
    import peft

    torch.manual_seed(0)
    model = their_model(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    usual = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p) * p.requires_grad
    model.save_pretrained(folder)
    return model


def losses(folder):
    return [x for row in rows(folder) for x in (row["loss"], row["grad_norm"])]


def test_the_steps_go_on_as_pefts_would(bases, tmp_path, monkeypatch):
    settings = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["input_layernorm"], "use_rslora": True}
    model = save_adapter(tmp_path / "adapter", bases("tied"), lora_dropout=0.1, **settings)
    batches, forward = [], Llama.forward

    def noting(self, tokens, *args, **keywords):
        batches.extend((tokens, targets) for targets in args if "document_starts" in keywords and self.training)
        return forward(self, tokens, *args, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Llama, "forward", noting)
        _, log = logged(train, fine_tuning(tmp_path / "run", tmp_path / "adapter", optimizer__weight_decay=0, **KEYS))
    assert "lora_dropout = 0.1" in log
    trained = [p for p in model.parameters() if p.requires_grad]
    adam, theirs = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0), []
    for (tokens, targets), row in zip(batches[-3:], rows(tmp_path / "run"), strict=True):
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten().long())
        loss.backward()
        theirs += [loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()]
        adam.param_groups[0]["lr"] = row["lr"]
        adam.step()
        adam.zero_grad()
    assert losses(tmp_path / "run") == pytest.approx(theirs, rel=1e-4)
    shutil.rmtree(tmp_path / "adapter")  # the run needs only the base
    export(str(tmp_path / "run"), tmp_path / "again", adapter=True)
    assert logit_gap(tmp_path / "run", model) < 1e-3
    assert logit_gap(tmp_path / "run", with_peft(bases("tied"), tmp_path / "again")) < 1e-4


STACKS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], "target_modules": ["q_proj"]}
KINDS = {
    "one layer": ("untied", {"layers_to_transform": [1], "target_modules": ["v_proj", "up_proj"]}),
    "added tokens": ("untied", {"vocab_size": ROWS + 2, "modules_to_save": SAVED}),
    "added tokens, frozen": ("tied", {"vocab_size": ROWS + 2}),
    "fewer rows": ("untied", {"vocab_size": ROWS - 9}),
    "untied by peft": ("tied", {"modules_to_save": SAVED}),
    "only the head": ("tied", {"modules_to_save": ["lm_head"]}),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "token rows": ("untied", {"trainable_token_indices": [7, 3]}),
    "tied token rows": ("tied", {"trainable_token_indices": {"embed_tokens": [7, 3]}}),
    "fused matrices": ("phi3", {}),
    "hybrid": ("qwen3_5", {}),
    "experts": ("qwen3_moe", STACKS),
    "transformers backend": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "modules_to_save": ["attn.c_proj"]}),
}


@pytest.mark.parametrize(
    "kind", [each if each == "added tokens" else pytest.param(each, marks=pytest.mark.slow) for each in KINDS]
)
def test_an_adapter_is_the_same_model_when_read_trained_on_and_written(bases, tmp_path, kind):
    (base, settings), tokens = KINDS[kind], TOKENS % (ROWS - 9)
    tokens[0, :2] = torch.tensor([3, 7])
    model = save_adapter(tmp_path / "adapter", bases(base), **settings)
    assert logit_gap(tmp_path / "adapter", model, tokens) < 1e-4
    config = fine_tuning(tmp_path / "run", tmp_path / "adapter", optimizer__lr=0.0, training__steps=1, **NO_SHAPE)
    assert local_shape(config) == open_source(str(tmp_path / "adapter")).shape
    train(config)
    assert logit_gap(tmp_path / "run", model, tokens) < 1e-4
    export(str(tmp_path / "adapter"), tmp_path / "merged")
    assert logit_gap(tmp_path / "run", their_model(tmp_path / "merged"), tokens) < 1e-4

    import peft

    export(str(tmp_path / "run"), tmp_path / "again", adapter=True)
    plain = their_model(bases(base))
    plain.resize_token_embeddings(settings.get("vocab_size", ROWS), mean_resizing=False)
    assert logit_gap(tmp_path / "run", peft.PeftModel.from_pretrained(plain, tmp_path / "again"), tokens) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"lora__base_precision": "nf4"}, {"lora__rank": 0, "model__freeze": ["wq"]}])
@pytest.mark.exhaustive(but=["keys0"])
def test_it_trains_on_and_resumes_on_any_mesh(ranks, bases, tmp_path, keys):
    save_adapter(tmp_path / "adapter", bases("untied"), trainable_token_indices=[7, 3])
    train(fine_tuning(tmp_path / "alone", tmp_path / "adapter", **KEYS, **keys))
    config = fine_tuning(tmp_path / "run", tmp_path / "adapter", **KEYS, **keys)
    ranks(4)(stopped, config.replace({"parallelism.tensor_parallel_degree": 2}), 2)
    shutil.rmtree(tmp_path / "adapter")
    train(config)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)


@pytest.mark.parametrize("base", ["tied", "untied"])
def test_peft_loads_our_adapter_after_added_tokens(bases, tmp_path, base):
    added = [f"<new{i}>" for i in range(ROWS - 278)]  # two more than the embedding has room for
    train(fine_tuning(tmp_path / "run", bases(base), tokenizer__add_tokens=added, lora__rank=2, **KEYS))
    export(str(tmp_path / "run"), tmp_path / "adapter", adapter=True)
    model, tokens = with_auto_peft(tmp_path / "adapter"), TOKENS + 2
    assert their_tokenizer(tmp_path / "adapter").convert_tokens_to_ids(added[-1]) == ROWS + 1
    assert logit_gap(tmp_path / "run", model, tokens) < 1e-4 and logit_gap(tmp_path / "adapter", model, tokens) < 1e-4


def test_an_adapter_and_its_base_come_from_the_hub(bases, tmp_path, monkeypatch):
    model = save_adapter(tmp_path / "adapter", bases("tied"))
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="someone/base")
    shutil.copy(bases("tied") / "config.json", tmp_path / "adapter")  # as some trainers leave it
    for hub in serve_hub(tmp_path, monkeypatch):
        hub.repos |= {"someone/base": bases("tied"), "someone/lora": tmp_path / "adapter"}
        assert logit_gap("someone/lora", model) < 1e-4
        train(fine_tuning(tmp_path / "run", "someone/lora", **KEYS))
        export(str(tmp_path / "run"), tmp_path / "again", adapter=True)
        assert assumed_values(load_config(overrides={"model.init_from": "someone/lora"}))["lora.rank"] == 3
    assert json.loads((tmp_path / "again/adapter_config.json").read_text())["base_model_name_or_path"] == "someone/base"


@pytest.mark.parametrize(
    ("settings", "edits", "named"),
    [
        ({"use_dora": True}, {}, "use_dora = true"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, {}, "alpha_pattern"),
        ({"target_modules": ["q_proj", "lm_head"]}, {}, "an adapter on lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "lora_embedding_A"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({}, {"bias": "all"}, "bias"),
        ({}, {"peft_type": "IA3", "init_ia3_weights": True}, "peft_type"),
        ({}, {"a_later_variant": True}, "a_later_variant"),
        ({}, {"r": 4}, "but its base and settings make that"),
        ({}, {"base_model_name_or_path": "/nowhere"}, "needs its base.*base_model_name_or_path"),
        ({}, {"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused_by_name(bases, tmp_path, settings, edits, named):
    save_adapter(tmp_path / "adapter", bases("untied"), **settings)
    edit_json(tmp_path / "adapter/adapter_config.json", **edits)
    with pytest.raises(UserError, match=named):
        open_source(str(tmp_path / "adapter"))


def test_other_adapter_keys_and_a_folder_with_a_model_too_are_refused(bases, tmp_path):
    save_adapter(tmp_path / "adapter", bases("untied"))
    for keys, named in (({"lora__rank": 8}, r"lora\.rank = 8"), ({"lora__targets": ["wq"]}, r"Remove lora\.targets")):
        with pytest.raises(UserError, match=named):
            train(fine_tuning(tmp_path / "run", tmp_path / "adapter", **keys))
    shutil.copytree(bases("untied"), tmp_path / "adapter", dirs_exist_ok=True)
    with pytest.raises(UserError, match="both a model and an adapter"):
        open_source(str(tmp_path / "adapter"))


def test_a_printed_config_still_trains_the_adapter_on(bases, tmp_path):
    save_adapter(tmp_path / "adapter", bases("tied"))
    config = fine_tuning(tmp_path / "run", tmp_path / "adapter", training__steps=1, **NO_SHAPE)
    (tmp_path / "printed.toml").write_text(dump_config(config))
    train(load_config(tmp_path / "printed.toml"))
    rank = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"]
    assert load_config(tmp_path / "run/config.toml").lora.rank == rank
