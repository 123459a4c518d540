"""An edit of the model's source takes effect on every mesh, or fails by name. Each test makes the edit."""

import copy
import inspect
import sys
import types
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.any_mesh import ODD, SEED, Case, build, compare, global_batch, mesh_of, reference_run, sharded_run
from support.reference import Reference
from torch.distributed.tensor import Replicate, Shard

from torchtrain.errors import UserError
from torchtrain.models import Llama, llama, loss
from torchtrain.parallelisms import llama_table, parallelize_llama
from torchtrain.parallelisms.tensor_parallel import Replicated

CASE = Case(ODD, seq_len=13, batch=7)
HEAD = "        if targets is None:\n"
BLOCK = "        self.ffn_norm = "
EDITS = {
    "norm": {"weight.to(x.dtype), self.eps)": "1 + weight.to(x.dtype), self.eps)"},
    "norm_bias": {
        "else 1.0}": 'else 1.0, "bias": 0.25}\n        self.bias = nn.Parameter(torch.empty(dim))',
        "self.eps)": "self.eps) + self.bias",
    },
    "bias": {
        "init=Normal(0.02))": "init=Normal(0.02), bias=True)",
        "init=residual)": "init=residual, bias=True)",
        "bias=config.qkv_bias": "bias=True",
    },
    "activation": {"F.silu(gate)": "F.gelu(gate)"},
    "multiplier": {HEAD: "        input = input * 0.5\n" + HEAD},
    "soft_cap": {
        HEAD: "        z = 2 * (super().forward(input) / 2).tanh()\n"
        "        return z if targets is None else "
        "F.cross_entropy(z.flatten(0, 1), targets.flatten(), reduction='sum')\n" + HEAD
    },
    "z_loss": {"return log_sum - target_logit": "return log_sum - target_logit + 0.01 * log_sum**2"},
    "gain": {
        BLOCK: "        self.gain = nn.Parameter(torch.empty(config.dim))\n"
        "        self.init = {'gain': Normal(1.0)}\n" + BLOCK,
        "return x + _times(": "return x + self.gain * _times(",
    },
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


def edited(changes, shape):
    """A Llama from copies of llama.py and loss.py, in which each old text is replaced by its new one."""
    sources = {module: inspect.getsource(module) for module in (loss, llama)}
    for old, new in (pair for change in changes for pair in change.items()):
        assert any(old in source for source in sources.values()), f"the model no longer says {old!r}"
        sources = {module: source.replace(old, new) for module, source in sources.items()}
    for module, source in sources.items():
        name = module.__name__.replace("torchtrain.models.", "edited_")
        fork = sys.modules[name] = types.ModuleType(name)
        exec(source.replace("torchtrain.models.loss", "edited_loss"), vars(fork))
    sys.modules["edited_loss"].CHUNK_TOKENS = loss.CHUNK_TOKENS
    return fork.Llama(shape)


def edited_run(names, case, dp, tp):
    table = llama_table.llama_tp_plan() | ({"layers.*": Replicated()} if "gain" in names else {})
    with mock.patch.object(llama_table, "llama_tp_plan", lambda: table):
        return sharded_run(case, dp, tp, "cpu", partial(edited, [EDITS[name] for name in names]))


def check_edits(ranks, names, case, dp, tp):
    model = edited([EDITS[name] for name in names], ODD)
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
def test_edits_hold_under_fsdp_checkpointing_and_compile(ranks, names, dp, tp, mode, backend):
    check_edits(ranks, names, replace(CASE, activation_checkpoint=mode, compile=backend, micro=2), dp, tp)


def test_a_new_parameter_starts_as_its_module_says_and_is_counted():
    model = edited([EDITS["norm_bias"], EDITS["bias"], EDITS["gain"]], replace(ODD, dim=512))
    block = model.layers[1]
    assert (block.ffn_norm.bias == 0.25).all() and not block.attention.wo.bias.any()
    assert block.gain.std().item() == pytest.approx(1, rel=0.15)
    added = 5 * 512 + 2 * (5 * 512 + 2 * 130) + 2 * 512
    assert model.flops_per_token(8) == replace(ODD, dim=512).flops_per_token(8) + 6 * added


@pytest.mark.parametrize("line", ["self.gain = nn.Parameter(torch.ones(4))", "self.gain = nn.Buffer(torch.ones(4))"])
def test_a_tensor_with_no_stated_start_fails_by_name(line):
    with pytest.raises(UserError, match=r"layers\.0\.gain has no initial value\. Give its Block"):
        edited([{BLOCK: f"        {line}\n{BLOCK}"}], ODD)


def test_a_bias_that_the_fused_loss_would_drop_fails_by_name():
    model = edited([{"init=head)": "init=head, bias=True)"}], ODD)
    with pytest.raises(UserError, match=r"output\.bias"):
        model(*global_batch(CASE, 0))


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
def test_a_deep_copy_runs_its_own_blocks(ranks, mode, backend):
    ranks(1)(copy_and_change, mode, backend)


def test_another_activation_is_still_not_kept_for_backward():
    feed_forward, kept = edited([EDITS["activation"]], ODD).layers[0].feed_forward, []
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
