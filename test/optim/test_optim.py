import math

import pytest
import torch
from support.runs import REFERENCE_RATES
from torch import nn

from torchtrain.config.schema import OptimizerSection, SchedulerSection
from torchtrain.optim import stability
from torchtrain.optim.schedule import learning_rate
from torchtrain.optim.update import Optimizer


def rates(steps, peak=1.0, **schedule):
    return [learning_rate(step, steps, peak, SchedulerSection(**schedule)) for step in range(1, steps + 1)]


def test_the_reference_rates():
    assert rates(10, 8e-4, warmup_steps=2) == pytest.approx(REFERENCE_RATES, abs=1e-8)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"decay_type": "constant"}, [1, 1, 1, 1]),
        ({"decay_type": "cosine"}, [1, 0.8536, 0.5, 0.1464]),
        ({"decay_type": "sqrt"}, [1, 0.5, 0.2929, 0.1340]),
        ({"min_lr_factor": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"decay_fraction": 0.5}, [1, 1, 1, 0.5]),
        ({"decay_fraction": 0.0}, [1, 1, 1, 1]),
        ({"decay_steps": 2}, [1, 1, 1, 0.5]),
        ({"warmup_fraction": 0.5}, [1 / 3, 2 / 3, 1, 0.5]),
        ({"warmup_steps": 9}, [0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_schedules(schedule, expected):
    assert rates(4, **{"warmup_steps": 0} | schedule) == pytest.approx(expected, abs=1e-4)


def model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 4), nn.RMSNorm(4), nn.Linear(4, 3, bias=False)).to(device)


@pytest.mark.parametrize(("name", "max_norm"), [("AdamW", 0.5), ("Adam", 0.0), ("AdamW", 1e3)])
def test_updates_equal_torchs_with_no_decay_on_norms_and_embeddings(device, name, max_norm):
    ours, plain = model(device), model(device)
    config = OptimizerSection(name=name, beta1=0.8, beta2=0.7, eps=0.1, weight_decay=0.3)
    optimizer = Optimizer(ours, config, max_norm=max_norm, scale_loss=False)
    groups = [{"params": plain[:2].parameters(), "weight_decay": 0}, {"params": plain[2].parameters()}]
    reference = getattr(torch.optim, name)(groups, lr=0.1, betas=(0.8, 0.7), eps=0.1, weight_decay=0.3)
    for step in range(4):
        for each in (ours, plain):
            each(torch.tensor([step, 4], device=device)).square().sum().backward()
        torch.testing.assert_close(optimizer.step(0.1), nn.utils.clip_grad_norm_(plain.parameters(), max_norm or 1e9))
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_an_overflow_changes_nothing_but_the_scale_which_later_grows_again(device, monkeypatch):
    monkeypatch.setattr(stability, "_STEPS_TO_DOUBLE", 3)
    ours = model(device)
    optimizer, scales = Optimizer(ours, OptimizerSection(), max_norm=1.0, scale_loss=True), []
    for value in (math.inf, math.nan, 1.0, 1.0, 1.0, 1.0):
        for p in ours.parameters():
            p.grad = torch.full_like(p, value)
        if not optimizer.step(0.1).isfinite():
            torch.testing.assert_close(ours.state_dict(), model(device).state_dict(), rtol=0, atol=0)
            assert not any(x.any() for state in optimizer.optimizers[0].state.values() for x in state.values())
        scales.append(optimizer.loss_scale.item())
    assert scales == [32768, 16384, 16384, 16384, 32768, 32768]
