"""A user's own model, optimizers and metrics get all that Llama and Adam get."""

import math
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.checkpoints import final_state, stopped
from support.runs import curve, logged, rows, saved_state, small, train_or_error
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from torchtrain import Losses, UserError, load_config, train
from torchtrain.checkpoint.tensors import model_state
from torchtrain.cli import main
from torchtrain.datasets import prepare_corpus, train_batches
from torchtrain.parallelisms import apply_fsdp, apply_tensor_parallel, gathered
from torchtrain.placement import local


class Bigram(nn.Module):
    def __init__(self, vocab_size, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 6), nn.Linear(6, vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        self.mlp = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6), nn.Dropout(dropout))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.full((), 0.5), persistent=False)

    def init_weights(self, seed):
        for i, p in enumerate(self.parameters()):
            local(p.detach()).fill_(0.01 * i + seed)
        self.calls.zero_(), self.scale.fill_(0.5)

    def forward(self, tokens, targets, **extras):
        self.calls += self.training
        hidden = self.mlp(self.embedding(tokens)) * self.scale
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1).float(), targets.flatten(), reduction="sum")
        size = (hidden.square().sum(-1) * (targets != -100)).sum()
        return Losses(loss + 3 * size, {"loss": loss, "size": size})


def build(config, vocab_size, mesh):
    with torch.device("meta" if config.extra.get("meta") else "cpu"):
        model = Bigram(vocab_size, config.extra.get("dropout", 0.0))
    apply_tensor_parallel(model, mesh, {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()})
    return apply_fsdp(model, mesh, [], precision=config.training.precision) if mesh["dp"].size() > 1 else model


class Counting(torch.optim.Optimizer):
    """As many from papers are: state that is made late, on the rank's shard, in lists, in numbers and in the group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "total": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["total"] += 1
            for p in group["params"]:
                state, gradient = self.state[p], local(p.grad)
                state["count"] = state.get("count", 0) + 1
                (average,) = state.setdefault("averages", [torch.zeros_like(gradient)])
                average.lerp_(gradient, 1 / state["count"])
                local(p).sub_(average, alpha=group["lr"] / group["total"])


def make(model, config):
    up = [{"params": [model.mlp[0].weight], "lr": 0.5}, {"params": [model.mlp[0].bias, model.embedding.weight]}]
    return [torch.optim.SGD(up, lr=0.05, momentum=0.9, foreach=True), Counting(model.mlp[2].parameters(), lr=0.2)]


OWN = {"model": build, "optimizers": make}


def test_training_equals_a_plain_loop(tmp_path):
    config = small(tmp_path / "run", training__max_norm=0.5, optimizer__lr=0.0)
    start = {}

    def build_and_keep(*arguments):
        model = build(*arguments)
        start.update({name: x.clone() for name, x in model.state_dict().items()})
        return model

    result = train(config, model=build_and_keep, optimizers=make)
    model = Bigram(301)
    model.load_state_dict(start)
    optimizers = make(model, config)
    factors = [1 / 3, 2 / 3, 1, *(n / 8 for n in range(7, -1, -1))]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factors.__getitem__) for each in optimizers]
    corpus = prepare_corpus(config.data, config.tokenizer, config.validation, seq_len=13, default_vocab_size=301)
    batches = train_batches(corpus.train, seed=0, start=0, global_batch_size=7, micro_batch_size=None, rank=0, size=1)
    for row, (batch,) in zip(rows(config.dump_folder), batches, strict=False):
        objective, sums = model(torch.from_numpy(batch.tokens), torch.from_numpy(batch.targets))
        (objective / 91).backward()
        expected = {key: x.item() / 91 for key, x in sums.items()}
        expected["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-5)
        for each in (*optimizers, *schedulers):
            each.step()
        model.zero_grad()
    assert rows(config.dump_folder)[0]["grad_norm"] > 0.5
    assert result.metrics | {"run": row["run"]} == row and row["step"] == 10
    assert train(config, **OWN).metrics == result.metrics


def test_the_run_goes_on_across_meshes_with_all_of_the_optimizers_state_and_the_buffers(ranks, tmp_path):
    keys = {"validation__fraction": 0.1, "validation__interval": 2}
    train(small(tmp_path / "whole", **keys), **OWN)
    for size, tp in [(4, 2), (2, 2), (4, 1)]:
        config = small(tmp_path / "run", parallelism__tensor_parallel_degree=tp, **keys)
        assert not ranks(size)(stopped, config, 3, **OWN)[0].finished
    train(small(tmp_path / "run", **keys), **OWN)
    metrics = ("loss", "size", "grad_norm", "val_loss")
    assert curve(tmp_path / "run", metrics) == [pytest.approx(r, abs=1e-5) for r in curve(tmp_path / "whole", metrics)]
    torch.testing.assert_close(final_state(tmp_path / "run"), final_state(tmp_path / "whole"), rtol=0, atol=1e-5)
    assert final_state(tmp_path / "run")["model"]["calls"] == 10  # and not in validation, which runs in eval mode


def test_a_model_on_the_meta_device_stays_tied_and_gets_its_unsaved_buffers_on_a_resume(tmp_path):
    whole, broken = (small(tmp_path / name, extra__meta=True, extra__dropout=0.5) for name in "ab")
    before = torch.get_rng_state()
    train(whole, model=build)
    assert torch.equal(torch.get_rng_state(), before)
    stopped(broken, 4, model=build)
    train(broken, model=build)
    assert curve(broken.dump_folder) == curve(whole.dump_folder)
    assert "head.weight" not in final_state(broken.dump_folder)["model"]


def random_numbers(config):
    drawn = []
    train(config, after_step=lambda *_: drawn.append(torch.rand(()).item()))
    return drawn


def test_random_numbers_differ_by_step_and_dp_rank_and_not_between_tp_peers(ranks, tmp_path):
    config = small(tmp_path / "run", training__steps=2, parallelism__tensor_parallel_degree=2, checkpoint__enable=False)
    a, b, c, d = ranks(4)(random_numbers, config)
    assert a == b and c == d and len({*a, *c}) == 4


def train_with_a_nan_on_one_rank(config):
    def poison(run, step):
        if step == 2 and dist.get_rank() == 1:
            run.model.scale.fill_(math.nan)

    return train_or_error(config, after_step=poison, **OWN)


def test_a_step_that_is_not_finite_is_skipped_by_any_optimizer(ranks, tmp_path):
    ranks(2)(train_with_a_nan_on_one_rank, small(tmp_path / "run", training__steps=4, checkpoint__interval=2))
    good, last = (saved_state(tmp_path / f"run/checkpoint/step-{step}") for step in (2, 4))
    assert (good["model"].pop("calls"), last["model"].pop("calls")) == (2, 4)
    torch.testing.assert_close(last, good, rtol=0, atol=0)


def test_any_optimizer_gets_gradients_without_the_loss_scale(tmp_path):
    def sgd(model, _config):
        return [torch.optim.SGD(model.parameters(), lr=0.1)]

    for precision in ("float32", "float16"):
        train(small(tmp_path / precision, training__precision=precision, training__max_norm=0.0), optimizers=sgd)
    full, half = ([row["loss"] for row in rows(tmp_path / name)] for name in ("float32", "float16"))
    assert half == pytest.approx(full, abs=4e-3) and half != full and full[-1] < full[0] - 0.1


def test_a_users_metrics_join_the_row_and_those_of_other_steps_are_warned_of(tmp_path):
    def report(run, step):
        return {"pieces": run.tokenizer.vocab_size + step, "ranks": torch.tensor(run.mesh.size())}

    _, log = logged(lambda: train(small(tmp_path / "run", metrics__log_freq=5), after_step=report))
    assert curve(tmp_path / "run", ["pieces", "ranks"]) == [{"pieces": 301 + n, "ranks": 1} for n in (1, 5, 10)]
    assert log.count("see metrics.log_freq") == 1


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_a_metric_that_comes_only_between_rows_is_refused_and_the_run_is_saved(ranks, tmp_path, n_ranks):
    outcomes = ranks(n_ranks)(train_with_a_score, small(tmp_path / "run", metrics__log_freq=5), 3)
    assert all("'score' at step 3, which has no row" in str(outcome) for outcome in outcomes)
    assert (tmp_path / "run/checkpoint/step-5").is_dir()
    ranks(n_ranks)(train_with_a_score, small(tmp_path / "run", metrics__log_freq=5), 10)
    assert rows(tmp_path / "run")[-1]["score"] == 10


def train_with_a_score(config, every):
    return train_or_error(config, after_step=lambda _, step: None if step % every else {"score": step})


def train_with_a_weights_norm(config, way):
    ways = {"whole": lambda x: float(gathered(x)), "float": float, "item": lambda x: x.item(), "as it is": lambda x: x}
    return train_or_error(config, after_step=lambda run, _: {"norm": ways[way](run.model.output.weight.norm())})


@pytest.mark.parametrize("way", ["whole", "float", "item", "as it is"])
def test_a_metric_of_a_sharded_weight_is_that_of_the_whole_or_is_refused(ranks, tmp_path, way):
    outcomes = ranks(2)(train_with_a_weights_norm, small(tmp_path / "run", training__steps=1), way)
    if way == "whole":
        weight = saved_state(tmp_path / "run/checkpoint/step-1")["model"]["output.weight"]
        assert rows(tmp_path / "run")[0]["norm"] == pytest.approx(weight.norm().item(), rel=1e-5)
    else:
        assert all("float(gathered(x))" in str(outcome) for outcome in outcomes)


def unsharded(config, vocab_size, mesh):
    return Bigram(vocab_size)


class WithExtraState(Bigram):
    def get_extra_state(self):
        return 1


def with_extra_state(config, vocab_size, mesh):
    return WithExtraState(vocab_size)


def forgetful(model, config):
    return make(model, config)[:1]


def twice(model, config):
    return make(model, config) * 2


def second_loss(run, step):
    return {"loss": 0.0}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": unsharded}, "embedding.weight is not sharded over dp"),
        ({"model": with_extra_state}, "no checkpoint would hold WithExtraState.get_extra_state()"),
        ({"optimizers": forgetful}, "mlp.2.weight is in 0 of the optimizers"),
        ({"optimizers": twice}, "embedding.weight is in 2 of the optimizers"),
        ({"after_step": second_loss}, "two metrics are named 'loss'"),
    ],
)
def test_what_would_be_silently_wrong_is_refused_by_name(ranks, tmp_path, options, expected):
    for error in ranks(2)(train_or_error, small(tmp_path / "run"), **OWN | options):
        assert isinstance(error, UserError) and expected in str(error)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "run"
    train(small(folder, training__steps=2, extra__note={"a.b": [1, "x"]}), **OWN)
    return folder


@pytest.mark.parametrize("command", [["eval"], ["generate"], ["export", "out"]])
def test_the_commands_refuse_a_users_model_by_name(own_run, capsys, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main([command[0], str(own_run), *command[1:]])
    assert "a user's own model, Bigram" in capsys.readouterr().err


def with_another_buffer(*arguments):
    model = build(*arguments)
    del model.calls
    model.register_buffer("visits", torch.zeros(()))
    return model


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "a user's own model, Bigram"),
        ({"model": build}, "also has optimizer.state.embedding.weight.momentum_buffer"),
        (OWN | {"model": with_another_buffer}, "lacks model.visits, and also has model.calls"),
    ],
)
def test_a_resume_with_other_code_names_the_difference(own_run, options, expected):
    assert expected in str(train_or_error(small(own_run, training__steps=3), **options))


def test_a_checkpoint_keeps_the_extra_table_and_a_resume_logs_a_change(own_run, tmp_path):
    config = load_config(shutil.copytree(own_run, tmp_path / "run") / "config.toml")
    assert config.extra == {"note": {"a.b": [1, "x"]}}
    _, log = logged(lambda: train(small(tmp_path / "run", training__steps=3, extra__note=1), **OWN))
    assert 'extra is {"note": 1}, and was {"note": {"a.b": [1, "x"]}}' in log


def test_init_from_takes_a_users_weights_into_a_new_run(own_run, tmp_path):
    train(small(tmp_path / "run", model__init_from=str(own_run), optimizer__lr=0.0), model=build)
    before, after = saved_state(own_run / "checkpoint/step-2")["model"], final_state(tmp_path / "run")["model"]
    torch.testing.assert_close(after, before | {"calls": torch.tensor(12.0)}, rtol=0, atol=0)


def test_a_z_loss_that_the_model_does_not_compute_is_refused(tmp_path):
    assert "training.z_loss is set" in str(train_or_error(small(tmp_path / "run", training__z_loss=0.1), model=build))


def test_the_buffers_of_a_block_in_torchs_checkpoint_wrapper_are_saved():
    state = model_state(nn.Sequential(checkpoint_wrapper(Bigram(5))))
    assert {name.rpartition(".")[2] for name in state} == {"weight", "bias", "calls"}


class CountingForAll(torch.optim.SGD):
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        self.state.setdefault("total", torch.zeros(())).add_(self.state["count"])
        super().step()


def test_an_optimizers_state_that_belongs_to_no_parameter_is_resumed(tmp_path):
    made = []

    def make_one(model, _config):
        made.append(CountingForAll(model.parameters(), lr=0.1, momentum=0.9))
        return made[-1:]

    for steps in (3, 4):
        train(small(tmp_path / "run", training__steps=steps), model=build, optimizers=make_one)
    assert (made[-1].state["count"], made[-1].state["total"]) == (4, 1 + 2 + 3 + 4)


def test_a_users_metric_may_start_as_ours_do_but_not_pass_for_the_validation_loss(tmp_path):
    def report(_run, step):
        return {"val_accuracy": 0.25} if step == 1 else {"val_loss": 1.0}

    error, log = logged(lambda: train_or_error(small(tmp_path / "run"), model=build, after_step=report))
    assert "val_accuracy: 0.25" in log and "two metrics are named 'val_loss'" in str(error)
    assert (tmp_path / "run/checkpoint/step-2").is_dir()


def test_a_scheduler_among_the_optimizers_and_a_metric_without_a_name_get_a_message(tmp_path):
    def with_scheduler(model, _config):
        return [sgd := torch.optim.SGD(model.parameters()), torch.optim.lr_scheduler.StepLR(sgd, 1)]

    with pytest.raises(UserError, match="StepLR is not an optimizer"):
        train(small(tmp_path / "run"), model=build, optimizers=with_scheduler)
    with pytest.raises(UserError, match="after_step returned float"):
        train(small(tmp_path / "run"), model=build, after_step=lambda *_: 1.5)
