"""An edit of the model takes effect on every mesh, or fails by name. Each test makes the edit, as a fork would."""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.any_mesh import ODD, SEED, Case, build, compare, global_batch, mesh_of, reference_run, sharded_run
from support.reference import Reference
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from torchtrain.errors import UserError
from torchtrain.models import Llama, llama, loss, new_model
from torchtrain.models.head import OutputHead
from torchtrain.models.initialisation import Normal
from torchtrain.models.linear import Linear
from torchtrain.parallelisms import parallelize_llama

CASE = Case(ODD, seq_len=13, batch=7)


class OffsetNorm(llama.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, 1 + self.weight.to(x.dtype), self.eps)


def with_bias(norm):
    class BiasedNorm(norm):
        def __init__(self, dim, *arguments):
            super().__init__(dim, *arguments)
            self.bias = nn.Parameter(torch.empty(dim))
            self.init["bias"] = 0.25

        def forward(self, x):
            return super().forward(x) + self.bias

    return BiasedNorm


def biased_linear(inputs, outputs, init, *, bias):
    return Linear(inputs, outputs, init=init, bias=True)


class GeluFeedForward(llama.FeedForward):
    def gated(self, gate, up):
        return F.gelu(gate) * up


def with_logits(function):
    def subclass(head):
        return type("EditedHead", (head,), {"to_logits": lambda self, x: function(head.to_logits(self, x))})

    return subclass


class GainBlock(llama.Block):
    tp_styles = llama.Block.tp_styles | {"": "replicated"}

    def __init__(self, config, index):
        super().__init__(config, index)
        self.gain, self.init = nn.Parameter(torch.empty(config.dim)), {"gain": Normal(1.0)}

    def forward(self, x, rope, attend):
        x = x + self.attention(self.attention_norm(x), rope=rope, attend=attend)
        return x + self.gain * self.feed_forward(self.ffn_norm(x))


def with_z_term(log_sum, target_logit):
    return log_sum - target_logit + 0.01 * log_sum**2


# The module and the name that each replaces, and a function from what was there to what comes.
EDITS = {
    "norm": (llama, "RMSNorm", lambda _: OffsetNorm),
    "norm_bias": (llama, "RMSNorm", with_bias),
    "bias": (llama, "projection", lambda _: biased_linear),
    "activation": (llama, "FeedForward", lambda _: GeluFeedForward),
    "multiplier": (llama, "OutputHead", with_logits(lambda x: x.mul_(0.5))),
    "soft_cap": (llama, "OutputHead", with_logits(lambda x: 2 * (x / 2).tanh())),
    "z_loss": (loss, "token_losses", lambda _: with_z_term),
    "gain": (llama, "Block", lambda _: GainBlock),
}
FUSED = tuple(name for name in EDITS if name != "soft_cap")


class EditedReference(Reference):
    def __init__(self, edits):
        super().__init__(ODD)
        self.edits = edits

    def linear(self, w, name, x):
        y = super().linear(w, name, x) + (w[f"{name}.bias"] if "bias" in self.edits else 0)
        return y * w[name.replace("feed_forward.w2", "gain")] if "gain" in self.edits and "w2" in name else y

    def norm(self, w, name, x):
        y = super().norm({f"{name}.weight": w[f"{name}.weight"] + ("norm" in self.edits)}, name, x)
        return y + w[f"{name}.bias"] if "norm_bias" in self.edits else y

    def activation(self, x):
        return x * (1 + (x / 2**0.5).erf()) / 2 if "activation" in self.edits else super().activation(x)

    def loss(self, logits, targets):
        logits = logits * (0.5 if "multiplier" in self.edits else 1)
        logits = 2 * (logits / 2).tanh() if "soft_cap" in self.edits else logits
        z = logits.logsumexp(-1)[targets != -100].square().mean()
        return super().loss(logits, targets) + (0.01 * z if "z_loss" in self.edits else 0)


@contextmanager
def editing(names):
    with ExitStack() as stack:
        for module, name, change in (EDITS[name] for name in names):
            stack.enter_context(mock.patch.object(module, name, change(getattr(module, name))))
        stack.enter_context(mock.patch("torchtrain.models.feed_forward.projection", llama.projection))
        yield


def edited(names, shape):
    with editing(names):
        return Llama(shape)


def edited_run(names, case, dp, tp):
    with editing(names):
        return sharded_run(case, dp, tp, "cpu")


def check_edits(ranks, names, case, dp, tp):
    model = edited(names, ODD)
    model.init_weights(SEED)
    expected = reference_run(CASE, dict(model.named_parameters()), EditedReference(names))
    compare(ranks(dp * tp)(edited_run, names, case, dp, tp), expected, tp)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reaches_the_loss_and_the_gradients(ranks, name, tp):
    check_edits(ranks, [name], CASE, 1, tp)


@pytest.mark.slow
@pytest.mark.parametrize("names", [FUSED, ("multiplier", "soft_cap")], ids=["fused", "soft_cap"])
@pytest.mark.parametrize(
    ("dp", "tp", "mode", "backend"),
    [(2, 1, "full", None), (2, 2, "selective", None), (1, 2, "full", "aot_eager"), (2, 2, "selective", "aot_eager")],
)
@pytest.mark.exhaustive(but=["2-1-full-None-fused", "2-2-selective-None-soft_cap", "1-2-full-aot_eager-soft_cap"])
def test_edits_hold_under_fsdp_checkpointing_and_compile(ranks, names, dp, tp, mode, backend):
    check_edits(ranks, names, replace(CASE, activation_checkpoint=mode, compile=backend, micro=2), dp, tp)


def test_a_new_parameter_starts_as_its_module_says_and_is_counted():
    model = edited(["norm_bias", "bias", "gain"], replace(ODD, dim=512))
    block = model.layers[1]
    assert (block.ffn_norm.bias == 0.25).all() and not block.attention.wo.bias.any()
    assert block.gain.std().item() == pytest.approx(1, rel=0.15)
    added = 5 * 512 + 2 * (5 * 512 + 2 * 130) + 2 * 512
    assert model.flops_per_token(8) == new_model(replace(ODD, dim=512)).flops_per_token(8) + 6 * added


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_a_tensor_with_no_stated_start_fails_by_name(kind):
    model = Llama(ODD)
    model.layers[0].gain = kind(torch.ones(4))
    with pytest.raises(UserError, match=r"layers\.0\.gain has no initial value\. Give its Block"):
        model.init_weights()


def test_a_bias_that_the_fused_loss_would_drop_fails_by_name():
    model = Llama(ODD)
    model.output.bias = nn.Parameter(torch.zeros(ODD.vocab_size))
    with pytest.raises(UserError, match=r"output\.bias"):
        model(*global_batch(CASE, 0))


def test_a_trained_factor_that_the_fused_loss_would_not_train_is_refused():
    factor = nn.Parameter(torch.ones(()))
    with (
        mock.patch.object(OutputHead, "to_logits", lambda _, x: x * factor),
        pytest.raises(UserError, match="to_logits"),
    ):
        Llama(ODD)(*global_batch(CASE, 0))


def test_an_edit_of_the_logits_reaches_generation_as_it_does_training():
    model, (tokens, targets) = edited(["multiplier", "soft_cap"], ODD), global_batch(CASE, 0)
    logits = model(tokens, cache=model.new_cache())
    torch.testing.assert_close(logits, 2 * (Reference(ODD).logits(dict(model.named_parameters()), tokens) / 4).tanh())
    plain = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(model(tokens, targets), plain)


def parallelize_with_a_stray_parameter(tp, owner):
    model, mesh = Llama(ODD), mesh_of(1, tp, "cpu")
    model.get_submodule(owner).stray = stray = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(UserError, match=rf"does not place {owner}\.stray"):
        parallelize_llama(model, mesh)
    stray.requires_grad_(False), model.norm.requires_grad_(False)
    return parallelize_llama(model, mesh).norm.weight.requires_grad


@pytest.mark.parametrize(("tp", "owner"), [(1, "layers.1"), (2, "layers.0.attention")])
def test_a_trainable_parameter_that_the_table_misses_is_refused_and_a_frozen_one_stays_frozen(ranks, tp, owner):
    assert ranks(tp)(parallelize_with_a_stray_parameter, tp, owner) == [False] * tp


def copy_and_change(mode, backend):
    torch._dynamo.reset()
    model, _ = build(replace(CASE, activation_checkpoint=mode, compile=backend), mesh_of(1, 1, "cpu"))
    twin, (tokens, targets) = copy.deepcopy(model), global_batch(CASE, 0)
    twin.init_weights(SEED + 1)
    total = twin(tokens, targets)
    total.backward()
    expected = Reference(ODD).logits(dict(twin.named_parameters()), tokens)
    torch.testing.assert_close(total, F.cross_entropy(expected.flatten(0, 1), targets.flatten(), reduction="sum"))
    assert all(p.grad is not None for p in twin.parameters()) and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["none", "selective", "full"])
@pytest.mark.exhaustive(but=["selective-aot_eager"])
def test_a_deep_copy_runs_its_own_blocks(ranks, mode, backend):
    ranks(1)(copy_and_change, mode, backend)


def test_another_activation_is_still_not_kept_for_backward():
    feed_forward, kept = edited(["activation"], ODD).layers[0].feed_forward, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        feed_forward(torch.ones(7, ODD.dim, requires_grad=True))
    assert len({x.data_ptr() for x in kept if x.shape == (7, ODD.hidden_dim)}) == 3  # gate, up and their product


def placements_of_norm_gradients():
    model, _ = build(CASE, mesh_of(1, 2, "cpu"))
    model(*global_batch(CASE, 0)).backward()
    return {p.grad.placements for name, p in model.named_parameters() if "norm" in name}


def test_replicated_gradients_are_summed_when_backward_returns(ranks):
    assert ranks(2)(placements_of_norm_gradients) == [{(Replicate(),)}] * 2


def run_with_the_strides_of_torch_2_11(case):
    def unpad(self, x, size, _):
        return x.narrow(self.dim, 0, size)

    with mock.patch.object(Shard, "_maybe_unpad_tensor", unpad):
        return edited_run([], case, 1, 2)


@pytest.mark.parametrize("mode", ["none", "selective"])
def test_a_gathered_sequence_may_keep_its_paddings_strides(ranks, mode):
    runs = ranks(2)(run_with_the_strides_of_torch_2_11, replace(CASE, activation_checkpoint=mode))
    compare(runs, reference_run(CASE, runs[0]["weights"], Reference(ODD)), 2)
