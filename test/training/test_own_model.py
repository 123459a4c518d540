"""A user's own model has every command, and each key is applied to it or refused."""

import json
import re
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.hugging_face import their_model
from support.runs import ROOT, TORCHRUN, as_file, curve, logged, rows, run, saved_state, small, train_or_error
from torch.distributed.fsdp import fully_shard

import torchtrain
from examples import gpt2
from torchtrain import UserError, train
from torchtrain.commands.export import export
from torchtrain.models import Llama
from torchtrain.models.feed_forward import FeedForward
from torchtrain.parallelisms import apply_activation_checkpointing, apply_fsdp, parallelize_llama
from torchtrain.pretrained.model_source import open_source

RUN = {"training__steps": 3, "validation__fraction": 0.1, "extra__dropout": 0.0}


class SquaredReLU(FeedForward):
    def gated(self, gate, up):
        return 50 * F.relu(gate).square() * up


class Edited(Llama):
    def __init__(self, shape):
        super().__init__(shape)
        for block in self.layers:
            block.feed_forward.__class__ = SquaredReLU


def edited(config, vocab_size, mesh):
    return Edited(config.model.shape())


def unedited(config, vocab_size, mesh):
    return Llama(config.model.shape())


def edited_and_sharded(config, vocab_size, mesh):
    return parallelize_llama(Edited(config.model.shape()), mesh)


def plain_unsplit(config, vocab_size, mesh):
    model = gpt2.GPT2(config, vocab_size)
    return apply_fsdp(model, mesh, model.blocks, cast_inputs=False)


def sharded_by_torch(config, vocab_size, mesh):
    return fully_shard(gpt2.GPT2(config, vocab_size), mesh=mesh["dp"])


def always_selective(config, vocab_size, mesh):
    model = gpt2.GPT2(config, vocab_size)
    apply_activation_checkpointing(model.blocks, "selective")
    return model


BUILDS = {"subclass": edited, "plain": gpt2.build}


@pytest.fixture(scope="module", params=BUILDS)
def trained(request, tmp_path_factory):
    """A run, and its LoRA run, which names none of the shape's keys."""
    folder, build = tmp_path_factory.mktemp("own"), BUILDS[request.param]
    train(small(folder / "full", model__n_layers=3, **RUN), model=build)
    unset = dict.fromkeys(("model__dim", "model__n_heads", "model__hidden_dim", "tokenizer__vocab_size"))
    keys = unset | {"model__init_from": str(folder / "full"), "lora__rank": 2, "optimizer__lr": 0.05}
    train(small(folder / "lora", **RUN, **keys), model=build)
    return folder, build


def final_state(folder):
    return saved_state(folder / "checkpoint/step-3")


def command(capsys, build, *words):
    capsys.readouterr()
    assert torchtrain.main(list(map(str, words)), model=build) == 0
    return capsys.readouterr().out


def unsharded(folder, build):
    """The model of the run in `folder`, with its weights as torch's own converter reads them."""
    config = small(folder, model__n_layers=3, model__vocab_size=301, **RUN)
    model = Edited(config.model.shape()) if build is edited else gpt2.GPT2(config, 301)
    model.load_state_dict(final_state(folder)["model"])
    return model.eval()


def logits_of(model, tokens):
    if isinstance(model, Llama):
        return model(tokens)
    tokens = tokens[:, -13:]
    return model(tokens, None, lambda logits, _: logits.hidden @ logits.weight.T, document_starts=None)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_eval_gives_the_runs_own_held_out_loss(trained, capsys, name):
    folder, build = trained
    measured = json.loads(command(capsys, build, "eval", folder / name, "--json"))
    assert measured["loss"] == pytest.approx(rows(folder / name)[-1]["val_loss"], abs=1e-5)


def test_generate_is_greedy_decoding_also_beyond_the_context(trained, capsys):
    folder, build = trained
    tokenizer, model = open_source(str(folder / "full"), own_model=True).tokenizer(), unsharded(folder / "full", build)
    ids = [tokenizer.bos_id, *tokenizer.encode("the")]
    for _ in range(20):
        ids.append(int(logits_of(model, torch.tensor([ids]))[0, -1].argmax()))
    flags = ["--prompt=the", "--temperature=0", "--max-new-tokens=20", "--precision=float32"]
    assert command(capsys, build, "generate", folder / "full", *flags) == tokenizer.decode(ids) + "\n"
    assert not torch.distributed.is_initialized()


def test_lora_trains_only_adapters_in_the_shape_of_init_from(trained):
    folder, _ = trained
    saved = final_state(folder / "lora")["model"]
    assert {name.rpartition(".")[2] for name in saved} == {"lora_a", "lora_b"}
    assert {name.split(".")[1] for name in saved} == {"0", "1", "2"}
    assert all(x.any() for x in saved.values())


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_plain_export_loads_into_the_users_class_and_computes_what_was_trained(trained, capsys, name):
    folder, build = trained
    out = folder / f"{name}-plain"
    command(capsys, build, "export", folder / name, out, *(["--plain"] if build is edited else []))
    assert not (out / "config.json").exists() and (out / "tokenizer.json").exists()
    expected, exported = unsharded(folder / "full", build), unsharded(folder / "full", build)
    state = expected.state_dict()
    if name == "lora":
        adapters = final_state(folder / name)["model"]
        for key in (key.removesuffix("lora_a") for key in adapters if key.endswith("lora_a")):
            state[f"{key}weight"] += (
                small(out, lora__rank=2).lora.scale * adapters[f"{key}lora_b"] @ adapters[f"{key}lora_a"]
            )
    for p in exported.parameters():
        p.detach().zero_()
    safetensors.torch.load_model(exported, out / "model.safetensors")
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(logits_of(exported, tokens), logits_of(expected, tokens))


@pytest.mark.slow
def test_a_subclass_exports_to_transformers_only_if_it_computes_the_same(tmp_path, capsys):
    for name, build in (("edited", edited), ("unedited", unedited)):
        train(small(tmp_path / name, **RUN), model=build)
    with pytest.raises(UserError, match=r"Edited computes something else than transformers.*--plain"):
        export(str(tmp_path / "edited"), tmp_path / "out", build=edited)
    with pytest.raises(UserError, match="trained by code whose model computes something else"):
        export(str(tmp_path / "edited"), tmp_path / "out", build=unedited)
    command(capsys, unedited, "export", tmp_path / "unedited", tmp_path / "out")
    model, tokens = Llama(small(tmp_path / "run", model__vocab_size=301).model.shape()), torch.arange(9)[None]
    model.load_state_dict(final_state(tmp_path / "unedited")["model"])
    torch.testing.assert_close(their_model(tmp_path / "out")(tokens).logits, model(tokens))


def test_a_script_measures_a_run_of_the_built_in_model_as_that_and_does_not_resume_it(tmp_path, capsys):
    train(small(tmp_path / "run", **RUN))
    measured = json.loads(command(capsys, edited, "eval", tmp_path / "run", "--json"))
    assert measured["loss"] == pytest.approx(rows(tmp_path / "run")[-1]["val_loss"], abs=1e-5)
    with pytest.raises(UserError, match=r"trained with the built-in model.*allow_changed_model"):
        train(small(tmp_path / "run", **RUN | {"training__steps": 4}), model=edited)


def test_a_model_that_ignores_the_documents_is_refused_where_they_are_masked(tmp_path):
    class Careless(gpt2.GPT2):
        def forward(self, tokens, targets, head, **extras):
            return super().forward(tokens, targets, head, document_starts=None)

    config = small(tmp_path / "run", data__mask_documents=True, **RUN)
    with pytest.raises(UserError, match=r"Careless ignores `document_starts`.*data\.mask_documents = false"):
        train(config, model=lambda config, vocab_size, mesh: Careless(config, vocab_size))
    assert train(config, model=edited).finished


def test_the_plain_command_says_what_to_run(trained, capsys):
    folder, _ = trained
    with pytest.raises(SystemExit, match="2"):
        torchtrain.main(["generate", str(folder / "lora"), "--prompt", "a b"])
    assert f"python YOUR_SCRIPT.py generate {folder / 'lora'} --prompt 'a b'" in capsys.readouterr().err


def test_lora_does_not_load_into_a_model_with_other_tensors(trained, capsys):
    def shallow(config, vocab_size, mesh):
        return gpt2.GPT2(small(trained[0] / "other"), vocab_size)

    with pytest.raises(SystemExit, match="2"):
        command(capsys, shallow, "eval", trained[0] / "lora")
    assert re.search("also has (blocks.2|layers.0)", capsys.readouterr().err)


def test_a_frozen_parameter_stays_and_samples_are_logged(tmp_path):
    first = {}

    def build(*arguments):
        model = gpt2.GPT2(*arguments[:2])
        first.update({name: x.clone() for name, x in model.state_dict().items()})
        return model

    config = small(tmp_path / "run", model__freeze=["blocks.0"], validation__prompts=["a"], **RUN)
    _, log = logged(lambda: train(config, model=build))
    same = {name for name, x in final_state(tmp_path / "run")["model"].items() if torch.equal(x, first[name])}
    assert same - {"blocks.1.k.bias"} == {name for name in first if name.startswith("blocks.0.")}
    assert 'sample: "a" -> "' in log


def test_checkpointing_and_compile_are_applied_to_a_model_that_ignores_them(tmp_path, monkeypatch):
    calls, graphs, compile = [], [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    def counted(*arguments):
        model = plain_unsplit(*arguments)
        model.blocks[0].norm1.register_forward_hook(lambda *_: calls.append(1))
        return model

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend))
    keys = {"training__steps": 2, "extra__dropout": 0.0, "checkpoint__enable": False}
    train(small(tmp_path / "full", training__activation_checkpoint="full", **keys), model=counted)
    assert len(calls) == 4 and not graphs
    train(small(tmp_path / "compiled", training__compile=True, **keys), model=plain_unsplit)
    assert graphs and curve(tmp_path / "compiled") == [pytest.approx(row) for row in curve(tmp_path / "full")]


REFUSED = [
    (plain_unsplit, "parallelism.tensor_parallel_degree", 2),
    (plain_unsplit, "parallelism.data_parallel_replicate_degree", 2),
    (edited_and_sharded, "parallelism.context_parallel_degree", 2),
    (edited_and_sharded, "training.precision", "bfloat16"),
    (sharded_by_torch, "training.precision", "bfloat16"),
    (sharded_by_torch, "lora.rank", 2),
    (sharded_by_torch, "model.freeze", ["norm"]),
]


@pytest.mark.slow
def test_a_key_that_cannot_be_applied_is_refused_by_name(ranks, tmp_path):
    for build, key, value in REFUSED:
        for error in ranks(2)(train_or_error, small(tmp_path / "run", **{key: value}), model=build):
            assert isinstance(error, UserError) and key in str(error)
    with pytest.raises(UserError, match='activation_checkpoint = "full", but the model was built with "selective"'):
        train(small(tmp_path / "run", training__activation_checkpoint="full"), model=always_selective)


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS.values())
def test_lora_is_the_same_run_on_2x2_and_across_a_resume(ranks, tmp_path, build):
    keys = RUN | {"lora__rank": 2, "optimizer__lr": 0.05, "lr_scheduler__decay_type": "constant"}
    keys["lr_scheduler__warmup_steps"] = 0
    train(small(tmp_path / "one", **keys), model=build)
    mesh = {"parallelism__tensor_parallel_degree": 2, "training__activation_checkpoint": "selective"}
    ranks(4)(train, small(tmp_path / "four", **keys | mesh | {"training__steps": 2}), model=build)
    mesh = {"parallelism__data_parallel_replicate_degree": 2, "parallelism__reshard_after_forward": False}
    ranks(4)(train, small(tmp_path / "four", **keys | mesh), model=build)
    four, one = (curve(tmp_path / name, ["loss", "grad_norm"]) for name in ("four", "one"))
    assert four == [pytest.approx(row, abs=1e-5) for row in one]


@pytest.mark.slow
def test_ranks_that_a_command_or_torchrun_starts_run_the_script(tmp_path):
    script, path = ROOT / "examples/gpt2.py", as_file(small(tmp_path / "run", **RUN))
    status, output = run([*TORCHRUN, "--nproc-per-node=1", script, path], tmp_path)
    assert status == 0 and f"python {script} export" in output, output
    flags = ["--parallelism.tensor_parallel_degree=2"]
    status, output = run([sys.executable, script, "eval", tmp_path / "run", *flags], tmp_path)
    assert status == 0 and f"loss {rows(tmp_path / 'run')[-1]['val_loss']:.4f}" in output, output


PLANNED_SIZES = ["--model.dim=32", "--model.n_heads=2", "--model.n_layers=1", "--training.seq_len=2048"]


def planned(capsys, build, *flags):
    return json.loads(
        command(
            capsys, build, "plan", *PLANNED_SIZES, "--gpus=2", "--gpu-type=h100", "--gpus-per-node=1", "--json", *flags
        )
    )


@pytest.mark.slow
def test_plan_counts_the_scripts_model_and_offers_only_layouts_that_it_takes(capsys):
    def wide(config, vocab_size, mesh):
        model = gpt2.GPT2(config, vocab_size)
        model.positions = torch.nn.Embedding(2**28, 32)  # which no test could hold
        apply_activation_checkpointing(model.blocks, "selective")
        return apply_fsdp(model, mesh, model.blocks, cast_inputs=False)

    layouts = planned(capsys, wide, "--model.vocab_size=300")
    assert {(row["tp"], row["replicas"], row["activation_checkpoint"]) for row in layouts} == {
        (1, 1, "none"),
        (1, 1, "selective"),
    }
    assert all(row["weights_bytes"] == pytest.approx(2**28 * 32 * 4 / 2, rel=1e-4) for row in layouts)
    assert not any(row["fits"] for row in layouts)
    # No number of these GPUs holds it. In 4 bits the built-in model would fit, but this one would not.
    flags = ["--gpus=1", "--gpu-type=h100", "--gpu-memory=8", "--lora.rank=2", "--model.vocab_size=300", "--json"]
    torchtrain.main(["plan", *PLANNED_SIZES, *flags], model=wide)
    assert "nf4" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_plan_of_an_unedited_subclass_is_that_of_the_built_in_model(capsys):
    ours, theirs = planned(capsys, None), planned(capsys, unedited)
    assert [(row["flags"], row["peak_bytes"]) for row in theirs] == [(row["flags"], row["peak_bytes"]) for row in ours]
