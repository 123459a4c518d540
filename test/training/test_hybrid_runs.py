"""A Gated DeltaNet hybrid in whole runs, with the other features and commands."""

import json

import pytest
import torch
from support.hybrid import HybridReference
from support.runs import curve, small, train_or_error

from torchtrain import train
from torchtrain.cli import main
from torchtrain.commands.generate import load_model
from torchtrain.config.schema import OptimizerSection
from torchtrain.models import new_model
from torchtrain.models.sampling import Sampling, sample
from torchtrain.optim.groups import assign
from torchtrain.pretrained.model_source import open_source

HYBRID = {
    "model__mixer_pattern": "DA",
    "model__attention_gate": True,
    "model__delta_key_heads": 2,
    "model__delta_value_heads": 4,
    "model__delta_key_dim": 7,
    "model__delta_value_dim": 5,
}
KEYS = {"training__steps": 6, "validation__fraction": 0.1, "metrics__log_freq": 1, "data__mask_documents": True}
STAGED = HYBRID | KEYS | {"optimizer__name": "Muon", "stages": [{"from_step": 3, "seq_len": 70}]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    config = small(tmp_path_factory.mktemp("hybrid") / "run", **STAGED)
    train(config)
    return config


def same_losses(folder, other):
    return curve(folder, ["loss", "val_loss"]) == [
        pytest.approx(x, abs=1e-5) for x in curve(other, ["loss", "val_loss"])
    ]


def test_muon_takes_the_projections_and_no_convolution(base):
    model = new_model(base.model.shape())
    assigned = assign(model, OptimizerSection(name="Muon"))
    taken = {name for name, p in model.layers[0].attention.named_parameters() if assigned[p].name == "Muon"}
    assert taken == {f"w{letter}.weight" for letter in "qkvgabo"}


def test_eval_gives_the_runs_own_validation_loss(base, capsys):
    assert main(["eval", str(base.dump_folder), "--json", "--job.device=cpu", "--training.precision=float32"]) == 0
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert figures["loss"] == pytest.approx(curve(base.dump_folder)[-1]["val_loss"], abs=1e-5)


@torch.no_grad()
def test_greedy_tokens_are_those_of_a_plain_recurrence_that_rereads_the_text(base):
    model = load_model(open_source(str(base.dump_folder)), "cpu")
    reference, weights, ids = HybridReference(model.config), dict(model.named_parameters()), [5, 40, 200]
    drawn = sample(model, list(ids), Sampling(temperature=0), 301)
    for _ in range(8):
        ids.append(int(reference.logits(weights, torch.tensor([ids]))[0, -1].argmax()))
        assert next(drawn) == ids[-1]


@pytest.mark.slow
def test_muon_and_stages_give_the_same_run_under_tp(base, ranks):
    folder = base.dump_folder.parent / "tp"
    ranks(2)(train_or_error, small(folder, **STAGED, parallelism__tensor_parallel_degree=2))
    assert same_losses(folder, base.dump_folder)


@pytest.mark.slow
def test_lora_learns_and_gives_the_same_run_under_tp(base, ranks):
    keys = KEYS | {"model__init_from": str(base.dump_folder), "lora__rank": 3, "validation__at_start": True}
    keys["training__activation_checkpoint"] = "selective"
    alone, split = base.dump_folder.parent / "lora", base.dump_folder.parent / "lora-tp"
    train(small(alone, **keys))
    ranks(2)(train_or_error, small(split, **keys, parallelism__tensor_parallel_degree=2))
    assert same_losses(split, alone)
    assert curve(alone)[-1]["val_loss"] < curve(alone)[0]["val_loss"]
