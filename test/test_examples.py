import re

import pytest
import torch
import torch.nn.functional as F
from support.runs import ROOT, TORCHRUN, run

from examples import own_loop, own_model


def printed_losses(script, folder):
    command = [*TORCHRUN, "--nproc-per-node=4", ROOT / "examples" / script, "--tp", "2", "--device", "cpu"]
    status, output = run(command, folder)
    assert status == 0, output
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_own_loop_learns_the_same_on_2x2_as_on_one_rank(ranks, tmp_path):
    (alone,) = ranks(1)(own_loop.main, 1, "cpu")
    assert alone[-1] < alone[0] / 2
    assert printed_losses("own_loop.py", tmp_path) == pytest.approx(alone, abs=1e-4)


def test_own_model_on_2x2_follows_the_plain_model(tmp_path):
    torch.manual_seed(0)
    model, expected = own_model.Network(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for x, y in map(own_model.batch, range(1, 21)):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2
    assert printed_losses("own_model.py", tmp_path) == pytest.approx(expected, abs=1e-4)
