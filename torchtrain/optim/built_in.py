"""The optimizers that `[optimizer]` describes, and the parameters that each gets."""

import torch
from torch import nn

from torchtrain.config.schema import OptimizerSection
from torchtrain.errors import UserError
from torchtrain.optim.muon import Muon


def built_in_optimizers(model: nn.Module, config: OptimizerSection, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Norms, biases and embeddings get no weight decay. Muon takes the blocks' matrices, and leaves AdamW the rest."""
    trained = [p for p in model.parameters() if p.requires_grad]
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    decayed = {p for p in trained if p.ndim > 1} - embeddings
    optimizers: list[torch.optim.Optimizer] = []
    if config.name == "Muon":
        lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
        hidden = decayed & {p for each in lists if each is not model for p in each.parameters() if p.ndim == 2}
        if not hidden:
            raise UserError('optimizer.name = "Muon", but no matrix in a list of blocks is trained. Use "AdamW".')
        settings = {"lr": config.lr, "momentum": config.momentum, "weight_decay": config.weight_decay}
        optimizers.append(Muon([p for p in trained if p in hidden], dtype=dtype, **settings))
        trained = [p for p in trained if p not in hidden]
    groups = [
        {"params": [p for p in trained if p in decayed], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p not in decayed], "weight_decay": 0.0},
    ]
    kind = torch.optim.Adam if config.name == "Adam" else torch.optim.AdamW
    adam = kind(groups, config.lr, (config.beta1, config.beta2), config.eps, fused=True)
    for p in trained:  # now and not in the first step, so that this step takes as much memory as any other
        moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        adam.state[p] = {"step": torch.zeros((), device=p.device), **moments}
    return [*optimizers, adam]
