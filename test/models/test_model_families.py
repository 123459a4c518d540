"""Every family computes what transformers' own class computes, from import through training to export.

transformers is imported inside functions, so that the ranks which import this file need not.
"""

import copy
import json
import shutil
from itertools import cycle, islice

import pytest
import torch
import torch.nn.functional as F
from support.any_mesh import mesh_of, whole
from support.family_settings import LINEAR, PLAIN, SETTINGS, SIZES, WINDOW
from support.hugging_face import (
    ROWS,
    TOKENS,
    edit_json,
    edit_weights,
    fine_tuning,
    logit_gap,
    save_random_model,
    their_model,
    their_tokenizer,
)
from support.runs import rows, small, train_or_error, write_text
from support.texts import TEXTS

from torchtrain import UserError, load_config, train
from torchtrain.commands.export import export
from torchtrain.commands.generate import load_model
from torchtrain.config.families import FAMILIES
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import prepare_corpus, train_batches
from torchtrain.evaluation.dataset import evaluate
from torchtrain.models import new_model
from torchtrain.models.lora import named_by
from torchtrain.models.sampling import Sampling, sample
from torchtrain.parallelisms import parallelize_llama
from torchtrain.pretrained.config_json import read_config
from torchtrain.pretrained.model_source import open_source
from torchtrain.pretrained.tensor_names import Layout, stored_as

TARGETS = TOKENS.roll(-1, 1)
NEWER = ["qwen3_moe", "qwen3_5", "qwen3_5_moe", "glm4_moe"]
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(family)` is the folder of a random model that transformers wrote."""
    root = tmp_path_factory.mktemp("families")

    def folder(family):
        import transformers

        if not (root / family).exists():
            settings = copy.deepcopy(SIZES | SETTINGS[family])
            save_random_model(root / family, transformers.AutoConfig.for_model(FAMILIES[family].model_type, **settings))
        return root / family

    return folder


def on_2x2(family):
    ep = 2 if "n_experts" in FAMILIES[family].switches else 1
    return {"parallelism__tensor_parallel_degree": 2, "parallelism__expert_parallel_degree": ep}


def gradients_on(folder, dp, tp, mode="none", backend=None, ep=None):
    """The summed loss's gradients under transformers' names."""
    torch._dynamo.reset()
    source, mesh = open_source(str(folder)), mesh_of(dp, tp, "cpu")
    options = {"activation_checkpoint": mode, "compile": bool(backend), "compile_backend": backend}
    options["expert_degree"] = ep or (2 if source.shape.n_experts and dp > 1 else 1)
    model = parallelize_llama(new_model(source.shape), mesh, **options).to_empty(device="cpu")
    source.load_into(model)
    tokens, targets = (x[:, :39].chunk(dp)[mesh["dp"].get_local_rank()] for x in (TOKENS, TARGETS))
    (dp * model(tokens, targets)).backward()
    ours = {name: whole(p.grad) for name, p in model.named_parameters()}
    stored = stored_as(source.shape, Layout(stacked=True))
    return {name: each.join(ours) for name, each in stored.items() if each.parts.keys() <= ours.keys()}


def check_gradients(runs, folder):
    reference = their_model(folder, attn_implementation="eager")
    logits = reference(TOKENS[:, :39]).logits
    F.cross_entropy(logits.flatten(0, 1), TARGETS[:, :39].flatten(), reduction="sum").backward()
    for run in runs:
        assert run.keys() == dict(reference.named_parameters()).keys()
        for name, p in reference.named_parameters():
            assert (run[name] - p.grad).norm() <= 1e-4 * p.grad.norm(), name


@every_family
def test_logits_and_greedy_tokens_are_transformers(saved, family):
    reference = their_model(saved(family), attn_implementation="eager")
    assert logit_gap(saved(family), reference) < 1e-4
    prompt = TOKENS[:1, :7]
    theirs = reference.generate(prompt, do_sample=False, max_new_tokens=12, eos_token_id=None, pad_token_id=0)
    ours = sample(load_model(open_source(str(saved(family)))), prompt[0].tolist(), Sampling(temperature=0), ROWS)
    assert list(islice(ours, 12)) == theirs[0, 7:].tolist()


@every_family
def test_gradients_in_one_process_are_transformers(ranks, saved, family):
    check_gradients(ranks(1)(gradients_on, saved(family), 1, 1), saved(family))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "olmo2", "gemma3"])
def test_gradients_with_more_tp_ranks_than_kv_heads(ranks, saved, family):
    check_gradients(ranks(4)(gradients_on, saved(family), 1, 4), saved(family))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), list(zip(FAMILIES, cycle(["selective", "full"]))))
def test_gradients_on_2x2_under_checkpointing(ranks, saved, family, mode):
    check_gradients(ranks(4)(gradients_on, saved(family), 2, 2, mode), saved(family))


@pytest.mark.slow
def test_gradients_when_three_ranks_experts_get_no_token(ranks, saved, tmp_path):
    folder = shutil.copytree(saved("glm4_moe"), tmp_path / "glm")
    edit_weights(folder, {"model.layers.1.mlp.gate.e_score_correction_bias": 9.0 * (torch.arange(12) < 3)})
    runs = ranks(4)(gradients_on, folder, 2, 2, ep=4)
    check_gradients(runs, folder)
    gradient = runs[0]["model.layers.1.mlp.experts.down_proj"]
    assert gradient[:3].any() and not gradient[3:].any()


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWER)
def test_packed_documents_have_the_gradients_that_transformers_gives_each_alone(saved, family):
    source, reference = open_source(str(saved(family))), their_model(saved(family))
    for part, targets in zip(*(x.split([3, 24, 13], dim=1) for x in (TOKENS, TARGETS)), strict=True):
        F.cross_entropy(reference(part).logits.flatten(0, 1), targets.flatten(), reduction="sum").backward()
    model = new_model(source.shape).to_empty(device="cpu")
    source.load_into(model)
    model(TOKENS, TARGETS, document_starts=torch.tensor([0, 3, 27, 40, 43, 67, 80])).backward()
    ours = {name: p.grad for name, p in model.named_parameters()}
    stored = stored_as(source.shape, Layout(stacked=True))
    for name, p in reference.named_parameters():
        assert (stored[name].join(ours) - p.grad).norm() <= 1e-4 * p.grad.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [*((family, None) for family in NEWER), ("qwen3_moe", ["w3"]), ("glm4_moe", ["attention", "shared"])],
)
@pytest.mark.exhaustive(but=["qwen3_5_moe-None", "glm4_moe-targets5"])
def test_lora_on_a_mesh_exports_merged_and_as_an_adapter_for_peft(ranks, saved, tmp_path, family, targets):
    import peft

    keys = {"lora__rank": 3, "lora__targets": targets, "optimizer__lr": 0.03, "training__steps": 3}
    config = fine_tuning(tmp_path / "run", saved(family), **keys, **on_2x2(family))
    assert all(result.finished for result in ranks(4)(train_or_error, config))
    export(str(tmp_path / "run"), tmp_path / "merged")
    export(str(tmp_path / "run"), tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(their_model(saved(family)), tmp_path / "adapter")
    with torch.no_grad():
        torch.testing.assert_close(
            adapted(TOKENS).logits, their_model(tmp_path / "merged")(TOKENS).logits, atol=1e-4, rtol=0
        )
    assert logit_gap(tmp_path / "run", adapted) < 1e-4 < 1e-2 < logit_gap(saved(family), adapted)


def test_pefts_targets_mean_in_a_hybrid_what_they_mean_there(saved):
    model = new_model(read_config(saved("qwen3_5"))[0])
    names = [name for name, _ in model.named_modules()]
    assert named_by(model, names, "q_proj") == {"layers.1.attention.wq", "layers.1.attention.wg"}
    assert named_by(model, names, "in_proj_z") == {"layers.0.attention.wg"}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), [("gemma3", "selective"), ("olmo3", "full")])
@pytest.mark.exhaustive(but=["olmo3-full"])
def test_gradients_of_unlike_blocks_under_compile(ranks, saved, family, mode):
    check_gradients(ranks(2)(gradients_on, saved(family), 1, 2, mode, "aot_eager"), saved(family))


@pytest.mark.slow
@every_family
@pytest.mark.exhaustive(but=["llama", "qwen3_moe", "qwen3_5_moe", "glm4_moe", "gemma3"])
def test_ten_steps_on_2x2_are_transformers_and_export_as_its_model(ranks, saved, tmp_path, family):
    reference = their_model(saved(family))
    constant = {"lr_scheduler__warmup_steps": 0, "lr_scheduler__decay_type": "constant", "optimizer__lr": 1e-3}
    config = fine_tuning(tmp_path / "run", saved(family), **on_2x2(family), **constant)
    assert all(result.finished for result in ranks(4)(train_or_error, config))

    tokenizer = TokenizerSection(path=str(saved(family)))
    samples = prepare_corpus(config.data, tokenizer, config.validation, seq_len=13, default_vocab_size=0).train
    batches = train_batches(samples, seed=0, start=0, global_batch_size=7, micro_batch_size=None, rank=0, size=1)
    groups = [
        {"params": [weight], "weight_decay": 0.0 if weight.ndim == 1 or "embed" in name else 0.1}
        for name, weight in reference.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    assert len(rows(config.dump_folder)) == 10
    for row, (batch,) in zip(rows(config.dump_folder), batches, strict=False):
        logits = reference(torch.from_numpy(batch.tokens)).logits
        loss = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-4)

    export(str(config.dump_folder), tmp_path / "out", shard_mb=0.02)
    exported = their_model(tmp_path / "out")
    assert type(exported) is type(reference)
    assert logit_gap(config.dump_folder, exported) < 1e-4
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


@every_family
def test_an_export_is_the_model_that_came_in_also_in_transformers_4s_spelling(saved, tmp_path, family):
    export(str(saved(family)), tmp_path / "out")
    with torch.no_grad():
        assert torch.equal(their_model(tmp_path / "out")(TOKENS).logits, their_model(saved(family))(TOKENS).logits)
    edit_json(tmp_path / "out/config.json", drop=["rope_parameters"])
    assert logit_gap(tmp_path / "out", their_model(tmp_path / "out")) < 1e-4


@every_family
def test_keys_that_a_config_leaves_out_have_transformers_defaults(tmp_path, family):
    """Compared with the config as transformers writes it back, with every key filled in."""
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 30, "num_attention_heads": 32, "intermediate_size": 8}
    given = sizes | {"model_type": FAMILIES[family].model_type, "vocab_size": 2**18}
    has_switch = "use_sliding_window" in FAMILIES[family].keys
    for more in ({}, {"use_sliding_window": True, "sliding_window": 9} if has_switch else {}):
        (tmp_path / "config.json").write_text(json.dumps(given | more))
        transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "filled")
        (shape, context), (filled, filled_context) = read_config(tmp_path), read_config(tmp_path / "filled")
        assert (shape.by_key(), context) == (filled.by_key(), filled_context)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention = true"),
        ("gemma3", {"rope_parameters": {"sliding_attention": LINEAR}}, 'sliding_attention.rope_type = "linear"'),
        ("gemma3", {"rope_parameters": LINEAR}, "a table for each of the layer_types"),
        ("gemma3", {"layer_types": ["linear_attention"] * 2}, "layer_types.*linear_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("qwen2", {"use_sliding_window": False}, "sliding_window is unset or switched off"),
        ("qwen2", {"attention_bias": True}, "attention_bias = true"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step = 2"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, r"mlp_only_layers = \[1\]"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate = false"),
        ("qwen3_5", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ("qwen3", {"rope_parameters": {"full_attention": PLAIN}}, "a table for full_attention"),
        ("mistral", {"layer_types": WINDOW["layer_types"]}, "has layer_types"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, 'rope_type = "longrope"'),
        ("phi3", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, 'rope_type = "yarn"'),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map.*mine.Model"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(saved, tmp_path, family, changes, named):
    shutil.copy(saved(family) / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        read_config(tmp_path)


def test_scaling_that_is_added_to_gemmas_config_of_transformers_5_is_not_lost(saved, tmp_path):
    shutil.copy(saved("gemma3") / "config.json", tmp_path)
    unscaled = {"full_attention": PLAIN | {"rope_theta": 500.0}, "sliding_attention": PLAIN}
    edit_json(tmp_path / "config.json", rope_parameters=unscaled, rope_scaling={"type": "linear", "factor": 4.0})
    assert read_config(tmp_path) == read_config(saved("gemma3"))


def test_phi_may_name_the_code_that_transformers_took_in(saved, tmp_path):
    shutil.copy(saved("phi3") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert read_config(tmp_path) == read_config(saved("phi3"))


@pytest.mark.slow
@every_family
@pytest.mark.exhaustive(but=["llama", "qwen2", "qwen3_5_moe", "gemma3"])
def test_a_model_from_scratch_learns_resumes_and_exports_as_its_family(tmp_path, family):
    import transformers

    keys = {"model__name": family, "model__n_layers": 6, "lr_scheduler__decay_type": "constant", "optimizer__lr": 0.02}
    keys |= {"model__sliding_window": 5} if "sliding_window" in FAMILIES[family].keys else {}
    for steps in (2, 4):
        train(small(tmp_path / "run", training__steps=steps, **keys))
    losses = [row["loss"] for row in rows(tmp_path / "run")]
    assert len(losses) == 4 and losses[-1] < losses[0] < 7
    export(str(tmp_path / "run"), tmp_path / "out")
    exported = their_model(tmp_path / "out")
    assert type(exported).__name__.lower().replace("_", "").startswith(family.replace("_", ""))
    assert logit_gap(tmp_path / "run", exported, TOKENS % 301) < 1e-4
    ours = open_source(str(tmp_path / "run")).tokenizer()
    ids = [[ours.bos_id, *each] for each in ours.encode_batch(TEXTS)]
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")(TEXTS).input_ids == ids
    assert their_tokenizer(tmp_path / "out")(TEXTS).input_ids == ids


@pytest.mark.parametrize(("family", "trust"), [("qwen2", None), ("qwen2", True), ("phi3", None), ("qwen3_5_moe", None)])
def test_a_tokenizer_that_is_not_the_familys_own_gives_our_ids(saved, tmp_path, monkeypatch, family, trust):
    import transformers

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    export(str(saved(family)), tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=trust)
    ours = open_source(str(saved(family))).tokenizer()
    texts = [*TEXTS, "the\nmesh of.\n", "e\u0301"]
    assert theirs(texts, add_special_tokens=False, split_special_tokens=True).input_ids == ours.encode_batch(texts)
    assert len(theirs) == ours.vocab_size


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe"])
def test_qwens_own_tokenizer_is_exported_with_no_class_of_its_own(saved, tmp_path, family):
    shutil.copytree(saved(family), tmp_path / "qwen")
    their_tokenizer(saved(family)).save_pretrained(tmp_path / "qwen")  # which puts Qwen's rules in
    export(str(tmp_path / "qwen"), tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.py"))
    ours = open_source(str(tmp_path / "qwen")).tokenizer()
    assert their_tokenizer(tmp_path / "out")(TEXTS, add_special_tokens=False).input_ids == ours.encode_batch(TEXTS)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model__qkv_bias": True}, "LlamaForCausalLM cannot state model.qkv_bias = True"),
        ({"model__sliding_window": 5}, "LlamaForCausalLM cannot state model.sliding_window = 5"),
        ({"model__logits_soft_cap": 30.0}, "LlamaForCausalLM cannot state model.logits_soft_cap = 30.0"),
        ({"model__dim": 30, "model__head_dim": 8}, "n_heads = 4 to divide model.dim = 30"),
        ({"model__name": "qwen3", "model__qk_norm": "all"}, "Qwen3ForCausalLM cannot state model.qk_norm = all"),
        ({"model__name": "phi3", "model__rope_scaling": True}, "Phi3ForCausalLM would compute another model.*llama3"),
    ],
)
def test_a_switch_that_the_family_lacks_trains_but_is_not_exported(tmp_path, keys, named):
    train(small(tmp_path / "run", training__steps=1, **keys))
    with pytest.raises(UserError, match=named):
        export(str(tmp_path / "run"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["gemma3", "smollm3", *NEWER])
def test_a_packed_document_gets_the_logits_that_it_has_alone(saved, family):
    reference, model = their_model(saved(family)), load_model(open_source(str(saved(family))))
    with torch.no_grad():
        alone = torch.cat([reference(part).logits for part in TOKENS.split([3, 24, 13], dim=1)], dim=1)
        packed = model(TOKENS, document_starts=torch.tensor([0, 3, 27, 40, 43, 67, 80]))
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_eval_on_2x2_gives_transformers_loss(ranks, saved, tmp_path):
    folder, text = saved("gemma3"), write_text(tmp_path / "text.txt", 10)
    keys = {"data.dataset": str(text), "training.precision": "float32", "parallelism.tensor_parallel_degree": 2}
    ids = torch.tensor([[*their_tokenizer(folder)(text.read_text()).input_ids, 1]])
    expected = their_model(folder)(ids, labels=ids).loss.item()
    for figures in ranks(4)(evaluate, str(folder), load_config(overrides=keys | {"job.device": "cpu"})):
        assert figures["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "degrees"),
    [
        ("gemma3", {"training__z_loss": 0.01}, {"tensor": 2, "context": 2}),
        ("qwen2", {"lora__rank": 3}, {"tensor": 4}),
        ("olmo3", {"optimizer__name": "Muon"}, {"tensor": 2}),
    ],
)
def test_other_features_give_one_curve_on_any_mesh(ranks, saved, tmp_path, family, keys, degrees):
    mesh = {f"parallelism__{axis}_parallel_degree": degree for axis, degree in degrees.items()}
    train(fine_tuning(tmp_path / "one", saved(family), training__steps=3, **keys))
    config = fine_tuning(tmp_path / "four", saved(family), training__steps=3, **keys, **mesh)
    assert all(result.finished for result in ranks(4)(train_or_error, config))
    for one, four in zip(rows(tmp_path / "one"), rows(tmp_path / "four"), strict=True):
        assert (four["loss"], four["grad_norm"]) == pytest.approx((one["loss"], one["grad_norm"]), abs=1e-4)


@pytest.mark.slow
def test_bfloat16_with_a_shared_kv_head_stays_near_float32(ranks, tmp_path):
    keys = {"model__name": "gemma3", "model__n_kv_heads": 1, "model__sliding_window": 5, "training__steps": 2}
    train(small(tmp_path / "exact", **keys))
    config = small(tmp_path / "half", training__precision="bfloat16", parallelism__tensor_parallel_degree=2, **keys)
    assert all(result.finished for result in ranks(2)(train_or_error, config))
    for exact, half in zip(rows(tmp_path / "exact"), rows(tmp_path / "half"), strict=True):
        assert (half["loss"], half["grad_norm"]) == pytest.approx((exact["loss"], exact["grad_norm"]), rel=0.03)


def test_imported_weights_keep_their_family_but_may_take_another_window(saved, tmp_path):
    for key, value in (("name", "olmo2"), ("head_dim", 8), ("qk_norm", False)):
        with pytest.raises(UserError, match=rf"model\.{key} = {value}, but model.init_from"):
            train(fine_tuning(tmp_path / "run", saved("qwen3"), **{f"model__{key}": value}))
    keys = {"model__name": "qwen3", "model__head_dim": 10, "training__steps": 1}
    train(fine_tuning(tmp_path / "run", saved("qwen3"), model__sliding_window=4, **keys))
    with pytest.raises(UserError, match=r"model\.sliding_window is 6, and was 4"):
        train(fine_tuning(tmp_path / "run", saved("qwen3"), model__sliding_window=6, **keys))
